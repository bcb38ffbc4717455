//! kubectl takes its flags before the verb too, so the commands that share those flags do.

use std::ffi::OsString;

use clap::{Arg, Command};

const VERBS: [&str; 3] = ["top", "why", "doctor"];

/// Moves such a verb in front of the flags. `words` starts with the program's name.
pub fn verb_first(mut words: Vec<OsString>, program: &Command) -> Vec<OsString> {
    if !words
        .get(1)
        .is_some_and(|word| word.as_encoded_bytes().starts_with(b"-"))
    {
        return words;
    }
    let verbs = VERBS
        .iter()
        .filter_map(|verb| program.find_subcommand(verb));
    let flags: Vec<_> = verbs
        .flat_map(Command::get_arguments)
        .filter(|flag| flag.get_action().takes_values() && !flag.is_require_equals_set())
        .collect();
    let is_verb = |at: &usize| VERBS.iter().any(|verb| words[*at] == *verb);
    let is_value = |at: &usize| {
        words[at - 1]
            .to_str()
            .is_some_and(|word| wants_value(word, &flags))
    };
    let mut candidates = (2..words.len()).filter(is_verb);
    let verb = candidates
        .clone()
        .find(|at| !is_value(at))
        .or_else(|| candidates.next());
    if let Some(at) = verb {
        words[1..=at].rotate_right(1);
    }
    words
}

/// Whether a word ends in one of these flags, whose value is then the next word.
fn wants_value(word: &str, flags: &[&Arg]) -> bool {
    if let Some(long) = word.strip_prefix("--") {
        return flags.iter().any(|flag| flag.get_long() == Some(long));
    }
    let letters = word.strip_prefix('-').unwrap_or_default();
    let takes_value = |letter| flags.iter().any(|flag| flag.get_short() == Some(letter));
    letters
        .split_once(takes_value)
        .is_some_and(|(_, value)| value.is_empty())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_verb_is_the_first_that_is_not_the_value_of_a_flag() {
        for (typed, read) in [
            ("-n doctor top", "top -n doctor"),
            (
                "--context why -An top doctor",
                "doctor --context why -An top",
            ),
            ("-n why why why", "why -n why why"),
            ("-ndoctor why top", "why -ndoctor top"),
            ("-nn why top", "why -nn top"),
            ("--namespace=a why top", "why --namespace=a top"),
            (
                "--insecure-skip-tls-verify why top",
                "why --insecure-skip-tls-verify top",
            ),
            ("-n a pod why", "why -n a pod"),
            ("-n top a", "top -n a"),
            ("-h top", "top -h"),
            ("top -n doctor", "top -n doctor"),
            ("run -- top", "run -- top"),
            ("--version", "--version"),
        ] {
            let words = |line: &str| {
                ["tranche"]
                    .into_iter()
                    .chain(line.split(' '))
                    .map(OsString::from)
                    .collect()
            };
            let expected: Vec<_> = words(read);
            assert_eq!(
                verb_first(words(typed), &crate::Command::command()),
                expected,
                "{typed}"
            );
        }
    }
}
