//! A block on disk, in version 1 of the format that `docs/prompt-cache.md` describes.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use siskin_pager::forget_cached;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128};

use super::block::{BlockData, BlockKey, KvBlock, MAX_POSITIONS};
use super::{CacheFolder, CacheGuard, DiskSettings};

const MAGIC: &[u8; 12] = b"SISKINKV\x01\0\0\0";
/// The magic, the prefix, and four words.
const FIXED_BYTES: usize = 44;
/// The most that a write leaves in the page cache.
const DIRTY_BYTES: usize = 8 << 20;

fn header(key: &BlockKey) -> Vec<u8> {
    let BlockKey { prefix, group, start, ref tokens, conversation_len } = *key;
    let words = [group, start, conversation_len, tokens.len()].map(|count| count as u32);
    let mut bytes = [&MAGIC[..], &prefix.to_le_bytes()].concat();
    bytes.extend(words.iter().chain(tokens).flat_map(|word| word.to_le_bytes()));
    bytes
}

/// A file of records, each followed by a checksum that covers all before it too.
pub struct BlockFile {
    file: File,
    checksum: u64,
    dirty_bytes: usize,
}

impl BlockFile {
    /// What a file has besides its records.
    pub fn overhead(key: &BlockKey, record_sizes: usize) -> u64 {
        (FIXED_BYTES + 4 * key.tokens.len() + 8 * (record_sizes + 1)) as u64
    }

    /// Returns `None` if the guard is no longer valid.
    pub fn create(
        disk: &DiskSettings,
        key: &BlockKey,
        guard: &CacheGuard,
    ) -> io::Result<Option<(Self, PathBuf)>> {
        make_private(&disk.folder)?;
        let header = header(key);
        let path = CacheFolder(&disk.folder).path(&disk.model, xxh3_128(&header));
        let mut options = OpenOptions::new();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.write(true).create(true).truncate(true).open(&path)?;
        if !guard.is_valid() {
            let _ = fs::remove_file(&path);
            return Ok(None);
        }
        let mut created = Self { file, checksum: 0, dirty_bytes: 0 };
        created.write(&header).inspect_err(|_| drop(fs::remove_file(&path)))?;
        Ok(Some((created, path)))
    }

    /// Opens a file if it still is this block's.
    pub fn reopen(path: &Path, key: &BlockKey) -> Option<Self> {
        let (file, found) = Self::open(path).ok()?;
        found.names_same(key).then_some(file)
    }

    fn open(path: &Path) -> io::Result<(Self, BlockKey)> {
        let mut file = File::open(path)?;
        let mut bytes = vec![0; FIXED_BYTES];
        file.read_exact(&mut bytes)?;
        let word = |bytes: &[u8], at: usize| u32::from_le_bytes(bytes.as_chunks().0[at]);
        let [group, start, conversation_len, count] =
            [7, 8, 9, 10].map(|at| word(&bytes, at) as usize);
        if !bytes.starts_with(MAGIC) || count > MAX_POSITIONS {
            return Err(io::ErrorKind::InvalidData.into());
        }
        bytes.resize(FIXED_BYTES + 4 * count, 0);
        file.read_exact(&mut bytes[FIXED_BYTES..])?;
        let mut opened = Self { file, checksum: xxh3_64(&bytes), dirty_bytes: 0 };
        opened.verify()?;
        let prefix = u128::from_le_bytes(bytes[MAGIC.len()..].as_chunks().0[0]);
        let tokens = (0..count).map(|at| word(&bytes[FIXED_BYTES..], at)).collect();
        Ok((opened, BlockKey { prefix, group, start, tokens, conversation_len }))
    }

    pub fn write(&mut self, record: &[u8]) -> io::Result<()> {
        self.checksum = xxh3_64_with_seed(record, self.checksum);
        self.file.write_all(record)?;
        self.file.write_all(&self.checksum.to_le_bytes())?;
        self.dirty_bytes += record.len();
        if self.dirty_bytes >= DIRTY_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    /// Takes the file out of the page cache.
    pub fn flush(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.dirty_bytes) > 0 {
            self.file.sync_data()?;
        }
        forget_cached(&self.file, 0..self.file.metadata()?.len());
        Ok(())
    }

    pub fn read(&mut self, record: &mut [u8]) -> io::Result<()> {
        self.file.read_exact(record)?;
        self.checksum = xxh3_64_with_seed(record, self.checksum);
        self.verify()
    }

    fn verify(&mut self) -> io::Result<()> {
        let mut stored = [0; 8];
        self.file.read_exact(&mut stored)?;
        let intact = stored == self.checksum.to_le_bytes();
        if intact { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
    }
}

/// Makes a folder that only its owner can enter. A user may have deleted it at any time.
fn make_private(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    #[cfg(unix)]
    fs::set_permissions(folder, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    Ok(())
}

/// Lists the blocks in a folder, of whichever model. Those that have expired or cannot be read are
/// removed.
pub fn scan(folder: &Path) -> io::Result<Vec<KvBlock>> {
    make_private(folder)?;
    CacheFolder(folder).remove_expired()?;
    let describe = |path: &Path| {
        let (opened, key) = BlockFile::open(path)?;
        let metadata = opened.file.metadata()?;
        let bytes = metadata.len();
        let last_used = metadata.modified()?;
        io::Result::Ok(KvBlock { key, data: BlockData::File(path.into()), bytes, last_used })
    };
    let paths = CacheFolder(folder).files().map(|file| file.path());
    Ok(paths
        .filter_map(|path| describe(&path).inspect_err(|_| drop(fs::remove_file(&path))).ok())
        .collect())
}
