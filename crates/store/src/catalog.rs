/// A model that has a short name.
pub struct CatalogEntry {
    pub name: &'static str,
    pub repository: &'static str,
    pub revision: &'static str,
    pub summary: &'static str,
}

pub const CATALOG: &[CatalogEntry] = &[
    CatalogEntry {
        name: "gemma4",
        repository: "mlx-community/gemma-4-26b-a4b-it-4bit",
        revision: "0d77464eeb233a2da68ebf9d7dc4edaac7db956d",
        summary: "Gemma 4 26B-A4B at 4 bits; a 14.2 GB download",
    },
    CatalogEntry {
        name: "granite",
        repository: "ibm-granite/granite-3.1-1b-a400m-instruct",
        revision: "main",
        summary: "Granite 3.1 1B-A400M, installed at 8 bits; a 2.7 GB download",
    },
];
