// What the two halves of a shortlist share.

var<immediate> p: ShortlistParams;

// The tokens of a chunk, and the chunks of a shortlist.
const CHUNK = 128u;
const LISTED = 64u;
const FLOOR = -1e30;

fn logit_at(row: u32, token: u32) -> f32 {
    return select(FLOOR, scratch[p.logits + row * p.vocabulary + min(token, p.vocabulary - 1)], token < p.vocabulary);
}
