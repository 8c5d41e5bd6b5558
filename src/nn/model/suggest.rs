//! Advice for a word that is not one of its choices.

use crate::{Error, Result};

/// The Jaro similarity from which a word is taken for a slip. Below it, a guess would mislead.
const LEAST_SIMILARITY: f64 = 0.7;

/// Common words that look nothing like the ones that model files use for the same thing.
const SYNONYMS: [(&str, &str); 6] = [
    ("learningrate", "lr"),
    ("epsilon", "eps"),
    ("dense", "linear"),
    ("filters", "out_channels"),
    ("units", "out_features"),
    ("alpha", "negative_slope"),
];

/// The most characters of a user's text that a message repeats.
const MAX_QUOTED: usize = 60;

/// The value that `word` names. `what` and `plural` say what kind of word it should be.
pub(super) fn choose<T: Copy>(
    what: &str,
    word: &str,
    plural: &str,
    choices: &[(&str, T)],
) -> Result<T> {
    let found = choices.iter().find(|(name, _)| *name == word);
    found.map(|&(_, value)| value).ok_or_else(|| unknown(what, word, plural, &names(choices)))
}

/// The error for a word that is none of its choices.
pub(super) fn unknown(what: &str, word: &str, plural: &str, choices: &[&str]) -> Error {
    Error::input(format!("unknown {what} {:?}; {}", excerpt(word), advice(word, plural, choices)))
}

/// The nearest choice, if one is near, and then all of them.
pub(super) fn advice(word: &str, plural: &str, choices: &[&str]) -> String {
    match nearest(word, choices) {
        Some(nearest) => format!("did you mean {nearest:?}? The {plural} are {}", list(choices)),
        None => format!("the {plural} are {}", list(choices)),
    }
}

fn nearest<'a>(word: &str, choices: &[&'a str]) -> Option<&'a str> {
    let word = letters(&excerpt(word));
    let similarity = |choice: &str| match SYNONYMS.contains(&(&word, choice)) {
        true => 1.0,
        false => strsim::jaro(&word, &letters(choice)),
    };
    let scored = choices.iter().map(|&choice| (similarity(choice), choice));
    let (score, choice) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score >= LEAST_SIMILARITY).then_some(choice)
}

/// A word without case or punctuation, so that `LeakyReLU` equals `leaky_relu`.
fn letters(word: &str) -> String {
    word.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

pub(super) fn names<'a, T>(choices: &[(&'a str, T)]) -> Vec<&'a str> {
    choices.iter().map(|&(name, _)| name).collect()
}

/// Words as a sentence lists them: `a, b and c`.
pub(super) fn list(words: &[&str]) -> String {
    match words {
        [most @ .., last] if !most.is_empty() => format!("{} and {last}", most.join(", ")),
        _ => words.concat(),
    }
}

/// The start of a user's text, short enough for a message and safe for a terminal.
pub(super) fn excerpt(text: &str) -> String {
    let printable = |c: char| if c.is_control() { ' ' } else { c };
    let mut start: String = text.chars().take(MAX_QUOTED).map(printable).collect();
    if text.chars().nth(MAX_QUOTED).is_some() {
        start.push('…');
    }
    start
}
