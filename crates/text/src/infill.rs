//! Fill in the middle: the prompt with which a code model writes what is missing at a cursor.

use crate::{Error, Result, Text};

/// Models were trained with these names, and any will do.
const REPOSITORY: &str = "project";
const FILE: &str = "file";
/// Goes before each file, for a model that has no marker for that.
const SNIPPET: &str = "\n\n--- snippet ---\n\n";

#[derive(Clone, Debug, Default)]
pub struct Infill {
    pub prefix: String,
    pub suffix: String,
    /// Other parts of the project, as names and texts.
    pub files: Vec<(String, String)>,
}

/// One family's control tokens.
struct Markers {
    /// Before the prefix, before the suffix, and before the middle.
    parts: [&'static str; 3],
    /// Before a repository's name, and before each file's.
    project: Option<[&'static str; 2]>,
}

const FAMILIES: [Markers; 4] = [
    // Qwen and Granite 4
    Markers {
        parts: ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
        project: Some(["<|repo_name|>", "<|file_sep|>"]),
    },
    // StarCoder and Granite 3
    Markers {
        parts: ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
        project: Some(["<repo_name>", "<file_sep>"]),
    },
    // DeepSeek
    Markers {
        parts: ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"], project: None
    },
    // GLM
    Markers { parts: ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"], project: None },
];

/// Beside its family's markers, a model may end the middle with one of these.
const ENDS: [&str; 4] = ["<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_separator|>"];

impl Text {
    pub fn can_infill(&self) -> bool {
        self.infill_markers().is_some()
    }

    /// The text for [`Tokenizer::encode_escaped`](crate::Tokenizer::encode_escaped). A control token
    /// that the code spells stays text.
    pub fn render_infill(&self, Infill { prefix, suffix, files }: &Infill) -> Result<String> {
        let Markers { parts, project } = self.infill_markers().ok_or(Error::NoInfill)?;
        let project = project.filter(|markers| !files.is_empty() && self.has_markers(markers));
        let escape = |text| self.tokenizer.escape(text);
        let mut prompt = String::new();
        if let Some([repository, separator]) = project {
            prompt += &format!("{repository}{REPOSITORY}\n");
            for (name, text) in files {
                prompt += &format!("{separator}{}\n{}", escape(name), escape(text));
            }
            prompt += &format!("{separator}{FILE}\n");
        } else {
            prompt.extend(files.iter().map(|(_, text)| format!("{SNIPPET}{}", escape(text))));
        }
        Ok(prompt + parts[0] + &escape(prefix) + parts[1] + &escape(suffix) + parts[2])
    }

    /// The tokens that end the middle, beside those that end any answer.
    pub fn infill_stop_tokens(&self) -> impl Iterator<Item = u32> {
        let own = self.infill_markers().into_iter();
        let own = own.flat_map(|it| it.parts.iter().chain(it.project.iter().flatten()));
        own.chain(&ENDS).filter_map(|marker| self.tokenizer.marker(marker))
    }

    fn infill_markers(&self) -> Option<&'static Markers> {
        FAMILIES.iter().find(|family| self.has_markers(&family.parts))
    }

    fn has_markers(&self, markers: &[&str]) -> bool {
        markers.iter().all(|marker| self.tokenizer.marker(marker).is_some())
    }
}
