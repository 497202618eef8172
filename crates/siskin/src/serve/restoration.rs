//! Tells when the files of a model that was unloaded for a change are as they were.

use crate::files::ModelFiles;

#[derive(Clone)]
pub struct Restoration {
    files: ModelFiles,
    /// A hash of their contents.
    digest: String,
    /// As they were at the last look, and when they were last read.
    seen: ModelFiles,
    tried: ModelFiles,
}

impl Restoration {
    pub fn new(files: ModelFiles, digest: String) -> Self {
        Self { seen: files.clone(), tried: files.clone(), files, digest }
    }

    /// Each state of the files is read once, and only if it has lasted since the last call.
    pub fn is_done(&mut self, goes_on: impl Fn() -> bool) -> bool {
        let seen = std::mem::replace(&mut self.seen, self.files.again());
        if seen.stamps == self.tried.stamps || seen.check().is_err() {
            return self.files.check().is_ok();
        }
        self.tried = seen;
        self.files.check().is_ok() || self.tried.still_hold(&self.digest, goes_on)
    }
}
