use std::collections::{BTreeMap, BTreeSet};

use crate::{Config, DType, Error, Folder, Result, Tensor, gguf, safetensors};

const INDEX: &str = "model.safetensors.index.json";

/// A model's config and its table of tensors.
pub struct Checkpoint {
    pub config: Config,
    /// The files that [`Tensor::file`] counts, by their names in the folder.
    pub files: Vec<String>,
    pub tensors: BTreeMap<String, Tensor>,
    /// Present when the config and the tensor names are GGUF's.
    pub vocabulary: Option<gguf::Vocabulary>,
}

impl Checkpoint {
    /// Reads the GGUF file of that name, or else the folder's config and safetensors files.
    pub fn read(folder: &dyn Folder, gguf: Option<&str>) -> Result<Self> {
        let mut checkpoint = Self::read_config(folder, gguf)?;
        if gguf.is_none() {
            checkpoint.files = shards(folder)?;
            for (file, name) in checkpoint.files.iter().enumerate() {
                let tensors = safetensors::read(folder, name)?.into_iter();
                checkpoint.tensors.extend(tensors.map(|(key, at)| (key, Tensor { file, ..at })));
            }
        }
        checkpoint.checked(folder)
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
            let gguf::Header { config, vocabulary, tensors, .. } = gguf::read(folder, name)?;
            let files = vec![name.into()];
            return Ok(Self { config, files, tensors, vocabulary: Some(vocabulary) });
        }
        if !folder.contains("config.json")? {
            return Err(Error::Missing {
                file: folder.locate("config.json"),
                remedy: "Give a GGUF file, or a folder with config.json and safetensors files.",
            });
        }
        let config = Config::read(folder, "config.json")?;
        Ok(Self { config, files: Vec::new(), tensors: BTreeMap::new(), vocabulary: None })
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

fn shards(folder: &dyn Folder) -> Result<Vec<String>> {
    let index = Config::read(folder, INDEX)?;
    let Some(places) = index.optional::<BTreeMap<String, String>>("weight_map")? else {
        return Ok(vec!["model.safetensors".into()]);
    };
    let shards: BTreeSet<_> = places.into_values().collect();
    match shards.iter().find(|name| name.contains(['/', '\\', ':'])) {
        Some(name) => Err(index.invalid("weight_map", &format!("names {name} in another folder"))),
        None => Ok(shards.into_iter().collect()),
    }
}
