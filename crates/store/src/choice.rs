//! Chooses among GGUF files by their names, as llama.cpp's `-hf` and Ollama's `hf.co/` do.

use siskin_model::gguf::Split;

const DEFAULT_TAGS: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// Marks of vision projectors, importance matrices and draft models.
const COMPANIONS: [&str; 6] = ["mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"];

/// The GGUF models among these files. A split one is given by its first part.
pub fn models(names: &[String]) -> Vec<String> {
    let is_first = |name: &&String| Split::of(name).is_none_or(|split| split.number == 1);
    let mut models: Vec<_> =
        names.iter().filter(|name| name.ends_with(".gguf")).filter(is_first).cloned().collect();
    let is_companion = |name: &String| COMPANIONS.iter().any(|mark| file_name(name).contains(mark));
    // Some publishers put such a word in the name of every model.
    if !models.iter().all(is_companion) {
        models.retain(|name| !is_companion(name));
    }
    models
}

/// The model that a type such as `q4_k_m`, or a file's name, stands for.
pub fn choose<'a>(models: &'a [String], tag: Option<&str>) -> Option<&'a String> {
    let Some(tag) = tag else {
        let usual = DEFAULT_TAGS.iter().find_map(|tag| choose(models, Some(tag)));
        return usual.or(models.first().filter(|_| models.len() == 1));
    };
    // The shortest, so that `Q4_K_M` is the plain file where there is also a `UD-Q4_K_M`.
    let length = |name: &&String| stem(name).len();
    let mut found: Vec<_> = models.iter().filter(|name| has_tag(name, tag)).collect();
    found.sort_by_key(length);
    match found[..] {
        [first, second, ..] if length(&first) == length(&second) => None,
        _ => found.first().copied(),
    }
}

/// `F16` is no part of `BF16`, nor `Q6_K` of `Q6_K_L`.
fn has_tag(name: &str, tag: &str) -> bool {
    let (name, tag) = (name.to_ascii_lowercase(), tag.to_ascii_lowercase());
    name.match_indices(&tag).any(|(start, _)| {
        let (before, after) = (&name[..start], &name[start + tag.len()..]);
        !before.ends_with(char::is_alphanumeric)
            && (after.is_empty() || after.starts_with(['.', '-', '/']))
    })
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// A file's name without its folder, its part's number and `.gguf`.
pub fn stem(path: &str) -> &str {
    let name = file_name(path);
    Split::of(name).map_or(name.trim_end_matches(".gguf"), |split| split.stem)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(names: &[&str], tag: Option<&str>) -> Option<String> {
        choose(&models(&Vec::from_iter(names.iter().map(|&name| name.into()))), tag).cloned()
    }

    #[test]
    fn a_tag_is_a_whole_word_of_any_case() {
        let names = [
            "mmproj-F16.gguf",
            "m-BF16.gguf",
            "m-UD-Q4_K_M.gguf",
            "m-Q4_K_M.gguf",
            "m-Q5_K_M.gguf",
            "m-Q6_K_L.gguf",
            "m-UD-Q4_K_XL.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
        ];
        for (tag, index) in [
            ("q4_k_m", Some(3)),
            ("UD-Q4_K_M", Some(2)),
            ("Q4_K_XL", Some(6)),
            ("Q8_0", Some(8)),
            ("m-BF16.gguf", Some(1)),
            ("F16", None),
            ("Q6_K", None),
            ("K_M", None),
        ] {
            assert_eq!(chosen(&names, Some(tag)).as_deref(), index.map(|at| names[at]), "{tag}");
        }
    }

    #[test]
    fn without_a_tag_the_usual_types_come_first_and_then_a_lone_model() {
        for (names, index) in [
            (&["m.Q8_0.gguf", "m.Q4_K_M.gguf"][..], Some(1)),
            (&["m.Q2_K.gguf", "m.Q8_0.gguf"], Some(1)),
            (&["eagle3-m-Q8_0.gguf", "m-MXFP4.gguf", "README.md"], Some(1)),
            (&["m-imatrix-Q4_0.gguf"], Some(0)),
            (&["m.Q2_K.gguf", "m.Q6_K.gguf"], None),
        ] {
            assert_eq!(chosen(names, None).as_deref(), index.map(|at| names[at]), "{names:?}");
        }
    }
}
