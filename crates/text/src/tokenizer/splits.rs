use fancy_regex::{Regex, RegexBuilder};

use crate::{Error, Result};

/// GPT-2's split into words.
pub const WORDS: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub const DIGITS: &str = r"\p{N}";

const MAX_PATTERNS: usize = 8;
const MAX_PATTERN_BYTES: usize = 2 << 10;
const MAX_COMPILED_BYTES: usize = 2 << 20;

/// Patterns that are applied in turn. Both the matches and the gaps between them become words.
pub struct Splits(Vec<Regex>);

impl Splits {
    pub fn new(patterns: &[String]) -> Result<Self, String> {
        if patterns.len() > MAX_PATTERNS || patterns.iter().any(|it| it.len() > MAX_PATTERN_BYTES) {
            return Err(format!("it splits by over {MAX_PATTERNS} patterns, or by one over 2 KiB"));
        }
        let compile = |pattern: &String| {
            let regex = RegexBuilder::new(pattern).delegate_size_limit(MAX_COMPILED_BYTES).build();
            regex.map_err(|error| format!("the pattern `{pattern}` is not valid ({error})"))
        };
        patterns.iter().map(compile).collect::<Result<_, _>>().map(Self)
    }

    /// An allowance for the compiled patterns and the states that they cache as they run, which
    /// the library does not report. The longest in use, gpt-oss's, reaches 3.3 MB.
    pub fn heap_bytes(&self) -> usize {
        let length: usize = self.0.iter().map(|pattern| pattern.as_str().len()).sum();
        (length * (16 << 10)).max(2 << 20)
    }

    pub fn for_each_word(&self, text: &str, visit: &mut impl FnMut(&str)) -> Result<()> {
        split(text, &self.0, visit)
    }
}

fn split(text: &str, patterns: &[Regex], visit: &mut impl FnMut(&str)) -> Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    let Some((pattern, finer)) = patterns.split_first() else {
        visit(text);
        return Ok(());
    };
    let mut done = 0;
    for found in pattern.find_iter(text) {
        let found = found.map_err(|error| Error::Split(error.to_string()))?;
        split(&text[done..found.start()], finer, visit)?;
        split(found.as_str(), finer, visit)?;
        done = found.end();
    }
    split(&text[done..], finer, visit)
}
