/// The name that was probably meant: a few keys away from what was typed, or one that holds it
/// or begins it. Case and punctuation do not count.
pub fn similar(typed: &str, names: impl IntoIterator<Item = String>) -> Option<String> {
    let letters = |text: &str| text.to_lowercase().replace(|it: char| !it.is_alphanumeric(), "");
    let typed = letters(typed);
    let near = names.into_iter().filter_map(|name| {
        let plain = letters(&name);
        let distance = strsim::damerau_levenshtein(&typed, &plain);
        let overlaps = typed.len() >= 3 && plain.contains(&typed) || typed.starts_with(&plain);
        (3 * distance <= plain.len() || overlaps).then_some((distance, name))
    });
    near.min_by_key(|(distance, _)| *distance).map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::similar;

    #[test]
    fn a_slip_finds_its_name_and_a_stranger_none() {
        let names = ["gemma4", "gpt-oss", "granite", "qwen3", "qwen3.6", "owner--SmolLM2-135M"];
        let meant = |typed| similar(typed, names.map(String::from));
        for (typed, name) in [
            ("granit", "granite"),
            ("grnaite", "granite"),
            ("Gemma-4", "gemma4"),
            ("gemma4:26b", "gemma4"),
            ("gptoss", "gpt-oss"),
            ("qwen36", "qwen3.6"),
            ("qwen", "qwen3"),
            ("smollm2", "owner--SmolLM2-135M"),
        ] {
            assert_eq!(meant(typed).as_deref(), Some(name), "{typed}");
        }
        ["llama", "x", "", "…"].iter().for_each(|typed| assert_eq!(meant(typed), None, "{typed}"));
    }
}
