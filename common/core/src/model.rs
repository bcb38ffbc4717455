//! Matching the names of cards as people write them.

/// Whether each word of `wanted` is a word of `model`, or several of its words run together.
pub fn matches(wanted: &str, model: &str) -> bool {
    let model = words(model);
    let found = |word: &String| {
        (0..model.len()).any(|start| {
            let mut rest = Some(word.as_str());
            model[start..].iter().any(|part| {
                rest = rest.and_then(|rest| rest.strip_prefix(part.as_str()));
                rest == Some("")
            })
        })
    };
    let wanted = words(wanted);
    !wanted.is_empty() && wanted.iter().all(found)
}

fn words(text: &str) -> Vec<String> {
    let words = text
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty());
    words.map(str::to_lowercase).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_words_match_in_any_case_and_spacing() {
        for (model, yes, no) in [
            (
                "NVIDIA A100-SXM4-80GB",
                ["A100", "a100 80gb", "NVIDIA-A100-SXM4-80GB"],
                ["A10", "A100 40GB", "-"],
            ),
            (
                "NVIDIA GeForce RTX 4090",
                ["4090", "RTX4090", "rtx_4090"],
                ["409", "RTX 4080", ""],
            ),
            (
                "NVIDIA L40S",
                ["L40S", "l40s", " nvidia l40s "],
                ["L4", "L40", "S"],
            ),
        ] {
            assert_eq!(
                yes.map(|wanted| matches(wanted, model)),
                [true; 3],
                "{model}"
            );
            assert_eq!(
                no.map(|wanted| matches(wanted, model)),
                [false; 3],
                "{model}"
            );
        }
    }
}
