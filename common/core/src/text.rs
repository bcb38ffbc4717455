//! Quoting what a user wrote.

/// As much of a user's text as a message should repeat.
pub fn excerpt(text: &str) -> String {
    text.chars().take(64).collect()
}
