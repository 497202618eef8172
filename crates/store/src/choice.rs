//! Chooses among a folder's or a repository's files by their names, as llama.cpp's `-hf` and
//! Ollama's `hf.co/` do.

use siskin_model::gguf::Split;

const INDEX: &str = "model.safetensors.index.json";
const DEFAULT_TAGS: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// The types of a vision projector, by preference.
const PROJECTOR_TAGS: [&str; 4] = ["BF16", "F16", "F32", "Q8_0"];
/// Words in the names of draft models and adapters.
const COMPANIONS: [&str; 9] =
    ["mtp", "eagle3", "dflash", "dspark", "draft", "drafter", "assistant", "lora", "adapter"];

/// Whether these files make a model for transformers, and are not just some that go with a GGUF.
pub fn has_safetensors_model(names: &[String]) -> bool {
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    let has_index = has(INDEX);
    let is_shard = |name: &String| {
        name.ends_with(".safetensors")
            && (name.starts_with("model") || has_index && !is_hidden(name))
    };
    has("config.json") && names.iter().any(is_shard)
}

/// Whether there are GGUF files, of which none is a model or a part of one.
pub fn has_only_companions(names: &[String]) -> bool {
    let mut files = names.iter().filter(|name| is_gguf(name) && !is_hidden(name)).peekable();
    files.peek().is_some() && files.all(|name| is_surely_a_companion(name))
}

pub fn is_gguf(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(".gguf")
}

/// Whether this is one of the several files that make a model for transformers.
pub fn stands_for_its_folder(name: &str) -> bool {
    name.ends_with(".safetensors") || ["config.json", INDEX].contains(&name)
}

/// Such as the `._NAME` that macOS leaves beside each file on a foreign disk or in an archive.
fn is_hidden(path: &str) -> bool {
    path.split('/').any(|name| name.starts_with('.'))
}

/// The GGUF models among these files. A split one is given by its first part.
pub fn models(names: &[String]) -> Vec<String> {
    let is_first = |name: &str| Split::of(name).is_none_or(|split| split.number == 1);
    let may_be_model = |name: &&String| {
        is_gguf(name) && is_first(name) && !is_hidden(name) && !is_surely_a_companion(name)
    };
    let mut models: Vec<_> = names.iter().filter(may_be_model).cloned().collect();
    // Some publishers put such a word in the name of every model.
    let marks = |name: &String| words(file_name(name)).filter(|word| is_companion(word)).count();
    let fewest = models.iter().map(marks).min();
    models.retain(|name| Some(marks(name)) == fewest);
    models.sort();
    models
}

/// A vision projector, an importance matrix, or a file in a folder such as `MTP`.
fn is_surely_a_companion(path: &str) -> bool {
    let name = file_name(path).to_ascii_lowercase();
    // A model that was quantized with an importance matrix also has its type in its name.
    is_projector(path)
        || name.contains("imatrix") && !words(&name).any(|word| is_type(&word))
        || path.split('/').any(|folder| is_companion(&folder.to_ascii_lowercase()))
}

fn is_type(word: &str) -> bool {
    let bits = ["iq", "q", "bf", "f", "mxfp"].iter().find_map(|kind| word.strip_prefix(kind));
    bits.is_some_and(|bits| bits.parse::<u8>().is_ok())
}

pub fn is_projector(path: &str) -> bool {
    file_name(path).to_ascii_lowercase().contains("mmproj")
}

/// Whether a folder is one in which a repository keeps the files of one type.
pub fn is_type_folder(name: &str) -> bool {
    words(name).any(|word| is_type(&word)) && words(name).all(|word| word.len() <= 5)
}

/// The vision projector among these files, unquantized if there is a choice. For a `model`, it is
/// not one whose name is nearer to that of another model there.
pub fn projector<'a>(names: &'a [String], model: Option<&str>) -> Option<&'a String> {
    // The words of a projector's name, up to its type, that a model's name lacks.
    let distance = |projector: &str, model: &str| {
        let named = words(stem(projector)).take_while(|word| !is_type(word));
        let is_foreign = |word: &String| {
            !["mmproj", "model"].contains(&&**word) && words(stem(model)).all(|own| own != *word)
        };
        named.filter(is_foreign).count()
    };
    let (others, mut projectors) = (models(names), Vec::new());
    for name in names.iter().filter(|it| is_gguf(it) && is_projector(it) && !is_hidden(it)) {
        let own = model.map_or(0, |model| distance(name, model));
        if others.iter().all(|other| distance(name, other) >= own) {
            let rank = PROJECTOR_TAGS.iter().take_while(|tag| !has_tag(name, tag)).count();
            projectors.push((own, rank, name));
        }
    }
    projectors.into_iter().min().map(|(_, _, name)| name)
}

fn is_companion(word: &str) -> bool {
    COMPANIONS.contains(&word)
}

fn words(name: &str) -> impl Iterator<Item = String> {
    name.split(|character: char| !character.is_alphanumeric()).map(str::to_ascii_lowercase)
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
    fn what_goes_with_a_model_is_never_the_model() {
        for companion in [
            "MTP/m-Q8_0-MTP.gguf",
            "MTP/m-Q8_0.gguf",
            "m-Q8_0-MTP.gguf",
            "m.mtp.Q8_0.gguf",
            "mtp-m-Q8_0.gguf",
            "m-DFlash-Q8_0.gguf",
            "m-it-assistant.Q8_0.gguf",
            "m-draft-Q4_K_M.gguf",
            "m-LoRA-Q8_0.gguf",
            "m.MMPROJ-Q8_0.gguf",
            "imatrix_unsloth.gguf",
            "m-imatrix.gguf",
            "._m-Q8_0.gguf",
            ".cache/m-Q8_0.gguf",
        ] {
            let names = [companion, "m-UD-Q4_K_XL.gguf"];
            assert_eq!(chosen(&names, None).as_deref(), Some(names[1]), "{companion}");
            assert_eq!(chosen(&names, Some("Q8_0")), None, "{companion}");
        }
        assert_eq!(chosen(&["MTP/m-Q8_0-MTP.gguf", "mmproj-F16.gguf"], None), None);
    }

    #[test]
    fn a_model_gets_its_own_projector_in_the_best_type() {
        for (names, index) in [
            (
                &["m-Q8_0.gguf", "mmproj-Q8_0.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf"][..],
                Some(3),
            ),
            (&["m-Q8_0.gguf", "mmproj-m-f16.gguf", "mmproj-m-bf16.gguf"], Some(2)),
            (&["q-3.6.gguf", "mmproj-q-3.5-BF16.gguf", "q-3.6.mmproj-Q8_0.gguf"], Some(2)),
            (&["q-3.6.gguf", "q-3.5-Q4_0.gguf", "mmproj-q-3.5-F16.gguf"], None),
            (&["renamed.gguf", "mmproj-q-3.5-F16.gguf"], Some(1)),
            (&["m.gguf", "._mmproj-F16.gguf", "mmproj.txt"], None),
        ] {
            let names = Vec::from_iter(names.iter().map(|&name| String::from(name)));
            assert_eq!(projector(&names, Some(&names[0])), index.map(|at| &names[at]), "{names:?}");
        }
    }

    #[test]
    fn a_model_may_have_a_companions_word_in_its_name() {
        for names in [
            &["m-MTP-Q4_0.gguf", "mmproj-Q8_0.gguf", "MTP/m-Q8_0.gguf"][..],
            &["My-Assistant-Q4_0.gguf", "My-Assistant-Q8_0-MTP.gguf"],
            &["m-IMATRIX-Q4_K_M.gguf", "m-F16.gguf", "m.imatrix.gguf"],
            &["flora-Q4_K_M.gguf", "m-Q8_0.gguf"],
        ] {
            assert_eq!(chosen(names, None).as_deref(), Some(names[0]));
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
            (&["M.GGUF"], Some(0)),
        ] {
            assert_eq!(chosen(names, None).as_deref(), index.map(|at| names[at]), "{names:?}");
        }
    }
}
