use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::panic::resume_unwind;
use std::thread;

use siskin_model::Strings;

use super::vocabulary::Vocabulary;

/// Marks a symbol that was merged into its left neighbour.
const GONE: u32 = u32::MAX;
/// Looking up the tokens of every rule is most of the time that a tokenizer takes to load.
const THREADS: usize = 4;

#[derive(Clone, Copy, Default)]
struct Merge {
    pair: (u32, u32),
    rank: u32,
    result: u32,
}

/// How a file says which neighbours are joined, and in what order.
pub enum Rules {
    /// Each is two tokens with a space between them. Earlier ones apply first.
    Pairs(Strings),
    /// SentencePiece joins whichever two spell the token with the highest score. A token
    /// without one is never made.
    Scores(Vec<Option<f32>>),
}

pub struct Merges(Table);

enum Table {
    /// Sorted by pair.
    Pairs(Vec<Merge>),
    /// By the id of the result.
    Ranks(Vec<Option<u32>>),
}

impl Merges {
    pub fn new(vocabulary: &Vocabulary, rules: Rules) -> Result<Self, String> {
        match rules {
            Rules::Pairs(pairs) => Self::from_pairs(vocabulary, &pairs),
            Rules::Scores(scores) => {
                Ok(Self(Table::Ranks(scores.into_iter().map(|score| score.map(rank)).collect())))
            }
        }
    }

    fn from_pairs(vocabulary: &Vocabulary, rules: &Strings) -> Result<Self, String> {
        let mut merges = vec![Merge::default(); rules.len()];
        let share = rules.len().div_ceil(THREADS).max(1);
        thread::scope(|scope| {
            let parts = merges.chunks_mut(share).enumerate().map(|(part, merges)| {
                let work = move || resolve(vocabulary, rules, part * share, merges);
                thread::Builder::new().spawn_scoped(scope, work)
            });
            Vec::from_iter(parts).into_iter().try_for_each(|part| {
                let part = part.map_err(|error| format!("no thread could read it: {error}"))?;
                part.join().unwrap_or_else(|panic| resume_unwind(panic))
            })
        })?;
        merges.sort_unstable_by_key(|merge| merge.pair);
        Ok(Self(Table::Pairs(merges)))
    }

    pub fn heap_bytes(&self) -> usize {
        match &self.0 {
            Table::Pairs(merges) => size_of_val(merges.as_slice()),
            Table::Ranks(ranks) => size_of_val(ranks.as_slice()),
        }
    }

    fn find(&self, vocabulary: &Vocabulary, pair: (u32, u32)) -> Option<Merge> {
        match &self.0 {
            Table::Pairs(merges) => {
                Some(merges[merges.binary_search_by_key(&pair, |merge| merge.pair).ok()?])
            }
            Table::Ranks(ranks) => {
                let halves = [pair.0, pair.1].map(|id| vocabulary.spelling(id));
                let result = vocabulary.id(&halves.concat())?;
                Some(Merge { pair, rank: (*ranks.get(result as usize)?)?, result })
            }
        }
    }

    /// Joins the best pair, leftmost first, until none is left. A word may be a whole document,
    /// so the symbols form a linked list and the pairs a heap.
    pub fn apply(&self, vocabulary: &Vocabulary, mut symbols: Vec<u32>) -> Vec<u32> {
        let count = symbols.len() as u32;
        let mut links: Vec<_> = (0..count).map(|at| (at.wrapping_sub(1), at + 1)).collect();
        let merge_at = |symbols: &[u32], links: &[(u32, u32)], at: u32| {
            let pair = (*symbols.get(at as usize)?, *symbols.get(links[at as usize].1 as usize)?);
            (pair.0 != GONE).then(|| self.find(vocabulary, pair))?
        };
        let candidate = |symbols: &[u32], links: &[(u32, u32)], at| {
            merge_at(symbols, links, at).map(|merge| Reverse((merge.rank, at)))
        };

        let mut heap: BinaryHeap<_> =
            (0..count).filter_map(|at| candidate(&symbols, &links, at)).collect();
        while let Some(Reverse((rank, at))) = heap.pop() {
            let Some(merge) = merge_at(&symbols, &links, at).filter(|merge| merge.rank == rank)
            else {
                continue;
            };
            let (before, right) = links[at as usize];
            let after = links[right as usize].1;
            (symbols[at as usize], symbols[right as usize]) = (merge.result, GONE);
            links[at as usize].1 = after;
            if let Some(link) = links.get_mut(after as usize) {
                link.0 = at;
            }
            heap.extend([before, at].into_iter().filter_map(|at| candidate(&symbols, &links, at)));
        }
        symbols.retain(|&symbol| symbol != GONE);
        symbols
    }
}

/// Falls as the score rises. The bits of a negative float already do so, and lie above the others'.
fn rank(score: f32) -> u32 {
    if score < 0.0 { score.to_bits() } else { (u32::MAX >> 1) - score.abs().to_bits() }
}

/// Fills `merges` from the rules of rank `first` and on.
fn resolve(
    vocabulary: &Vocabulary,
    rules: &Strings,
    first: usize,
    merges: &mut [Merge],
) -> Result<(), String> {
    let mut joined = Vec::new();
    for (rank, merge) in (first..).zip(merges) {
        let mut parse = || {
            let rule = rules.get(rank)?;
            let space = 1 + rule.get(1..)?.iter().position(|&byte| byte == b' ')?;
            let (left, right) = (&rule[..space], &rule[space + 1..]);
            joined.clear();
            joined.extend(left.iter().chain(right));
            let pair = (vocabulary.id(left)?, vocabulary.id(right)?);
            Some(Merge { pair, rank: rank as u32, result: vocabulary.id(&joined)? })
        };
        *merge = parse().ok_or_else(|| format!("merge {rank} joins unknown tokens"))?;
    }
    Ok(())
}
