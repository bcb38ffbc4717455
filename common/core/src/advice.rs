//! What a share's size means for the programs that run in it.

use crate::bytes::Bytes;

/// What a CUDA context costs on the hungriest card measured (Hopper), rounded up.
pub const CUDA_CONTEXT: Bytes = Bytes::mib(530);

/// Advice for a share that one CUDA context would fill more than half of.
pub fn context_warning(share: Bytes) -> Option<String> {
    (share < Bytes::gib(1)).then(|| {
        format!(
            "a CUDA context takes up to {CUDA_CONTEXT} in each process, which leaves little or \
             nothing of {share}; 1Gi or more is safer"
        )
    })
}

/// The fraction of a share that JAX should take, where its own three quarters would leave more than
/// a context and the CUDA libraries need.
pub fn jax_fraction(share: Bytes) -> Option<String> {
    let percent = (share - Bytes::gib(2))
        .whole_mib()
        .checked_mul(100)?
        .checked_div(share.whole_mib())?;
    (percent > 75).then(|| format!("0.{}", percent.min(95)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jax_gets_more_only_of_a_large_share() {
        let fractions =
            [0, 8, 10, 20, 80].map(|gib| jax_fraction(Bytes::gib(gib)).unwrap_or_default());
        assert_eq!(fractions, ["", "", "0.80", "0.90", "0.95"]);
    }
}
