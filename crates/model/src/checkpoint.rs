use std::collections::BTreeMap;

use crate::gguf::Split;
use crate::{
    Config, DType, Embedder, Error, Folder, Result, Tensor, families, foreign, gguf, safetensors,
    shards,
};

/// In all the files of a model. Qwen3.5 397B in FP8 has some 190,000.
const MAX_TENSORS: usize = 1 << 18;

/// A model's config and its table of tensors.
pub struct Checkpoint {
    pub config: Config,
    /// The files that [`Tensor::file`] counts, by their names in the folder.
    pub files: Vec<String>,
    pub tensors: BTreeMap<String, Tensor>,
    /// Present when the config and the tensor names are GGUF's.
    pub vocabulary: Option<gguf::Vocabulary>,
    /// The length of the GGUF header that holds the config, or 0.
    pub header_bytes: u64,
    /// What sentence-transformers' files say, if the folder has them.
    pub embedder: Option<Embedder>,
}

impl Checkpoint {
    /// Reads the GGUF file of that name with any other parts of it, or else the folder's config
    /// and safetensors files.
    pub fn read(folder: &dyn Folder, gguf: Option<&str>) -> Result<Self> {
        // A model that cannot run is refused for that, whatever its other files are like.
        Self::read_if(folder, gguf, |checkpoint| families::recognize(checkpoint).map(drop))
    }

    /// The same for what only goes with a model, such as its drafter.
    pub fn read_companion(folder: &dyn Folder, gguf: Option<&str>) -> Result<Self> {
        Self::read_if(folder, gguf, |_| Ok(()))
    }

    fn read_if(
        folder: &dyn Folder,
        gguf: Option<&str>,
        check_config: fn(&Self) -> Result<()>,
    ) -> Result<Self> {
        let first = gguf.map(|name| Split::of(name).map_or(name.into(), |split| split.name(1)));
        let mut checkpoint = Self::read_config(folder, first.as_deref())?;
        check_config(&checkpoint)?;
        match first {
            Some(first) => checkpoint.add_parts(folder, &first)?,
            None => {
                for name in shards::names(folder)? {
                    let tensors = safetensors::read(folder, &name)?;
                    checkpoint.add_file(name, tensors)?;
                }
            }
        }
        checkpoint.checked(folder)
    }

    /// Adds the parts after the first, if `llama-gguf-split` made any.
    fn add_parts(&mut self, folder: &dyn Folder, first: &str) -> Result<()> {
        let count = self.config.optional("split.count")?.unwrap_or(0);
        if count < 2 {
            return Ok(());
        }
        let Some(split) = Split::of(first).filter(|split| split.count == count) else {
            let what = format!("one of {count} parts under this name");
            let remedy =
                format!("Give the first as NAME-00001-of-{count:05}.gguf, beside the rest.");
            return Err(Error::unsupported(folder.locate(first), what, remedy));
        };
        for number in 2..=count {
            let name = split.name(number);
            let gguf::Header { config, tensors, .. } = gguf::read(folder, &name)?;
            if config.get::<usize>("split.no")? != number - 1 {
                let what = "a part whose number does not match its name";
                let remedy = "Give the parts their own names back.";
                return Err(Error::unsupported(config.file(), what, remedy));
            }
            self.add_file(name, tensors)?;
        }
        match self.config.optional::<usize>("split.tensors.count")? {
            Some(count) if count != self.tensors.len() => {
                let problem = format!("is {count}, but the parts hold {}", self.tensors.len());
                Err(self.config.invalid("split.tensors.count", &problem))
            }
            _ => Ok(()),
        }
    }

    fn add_file(&mut self, name: String, tensors: BTreeMap<String, Tensor>) -> Result<()> {
        if self.tensors.len() + tensors.len() > MAX_TENSORS {
            let what = format!("a model of over {MAX_TENSORS} tensors");
            return Err(Error::too_large(self.config.file(), what));
        }
        let file = self.files.len();
        self.tensors.extend(tensors.into_iter().map(|(key, at)| (key, Tensor { file, ..at })));
        self.files.push(name);
        Ok(())
    }

    /// Reads a checkpoint whose tensors were all moved into one file.
    pub fn read_moved(
        folder: &dyn Folder,
        gguf: Option<&str>,
        file: &str,
        tensors: BTreeMap<String, Tensor>,
    ) -> Result<Self> {
        Self { files: vec![file.into()], tensors, ..Self::read_config(folder, gguf)? }
            .checked(folder)
    }

    fn read_config(folder: &dyn Folder, gguf: Option<&str>) -> Result<Self> {
        if let Some(name) = gguf {
            let gguf::Header { config, vocabulary, tensors, length } = gguf::read(folder, name)?;
            let (files, vocabulary) = (vec![name.into()], Some(vocabulary));
            return Ok(Self {
                config,
                files,
                tensors,
                vocabulary,
                header_bytes: length,
                embedder: None,
            });
        }
        if !folder.contains("config.json")? {
            foreign::check_layout(folder)?;
            let file = folder.locate("config.json");
            return Err(Error::Missing { file, remedy: foreign::GIVE_A_MODEL });
        }
        let config = Config::read(folder, "config.json")?;
        let (files, tensors) = Default::default();
        let embedder = Embedder::read(folder)?;
        Ok(Self { config, files, tensors, vocabulary: None, header_bytes: 0, embedder })
    }

    pub fn is_gguf(&self) -> bool {
        self.vocabulary.is_some()
    }

    /// Makes sure that every tensor of a known type lies inside its file.
    fn checked(self, folder: &dyn Folder) -> Result<Self> {
        let mut ends = vec![0; self.files.len()];
        for (name, tensor) in &self.tensors {
            let file = || folder.locate(&self.files[tensor.file]);
            match tensor.end() {
                Some(end) => ends[tensor.file] = ends[tensor.file].max(end),
                None if matches!(tensor.dtype, DType::Other(_)) => {}
                None => return Err(Error::damaged(file(), format!("`{name}` has no valid size"))),
            }
        }
        for (name, end) in self.files.iter().zip(ends) {
            let size = folder.length(name)?;
            if size < end {
                let problem = format!("it is truncated, with {size} of its {end} bytes");
                return Err(Error::damaged(folder.locate(name), problem));
            }
        }
        Ok(self)
    }
}
