//! Writes out the loops that a shader marks with `@unroll`. WGSL has no such hint, and NVIDIA's driver
//! leaves a long loop as it is: it then waits for each turn's loads in turn, and keeps the arrays that
//! the loop indexes in memory.

/// A loop must read `@unroll for (var i = 0u; i < COUNT; i++) {`, where `COUNT` is a number, or a
/// constant that the source defines as one.
pub fn unroll(source: &str) -> String {
    expand(source, source)
}

fn expand(text: &str, source: &str) -> String {
    let Some((before, rest)) = text.split_once("@unroll for (var ") else { return text.into() };
    let (head, rest) = rest.split_once('{').expect("the loop has a body");
    let words = Vec::from_iter(head.split([' ', ';']).filter(|word| !word.is_empty()));
    let [variable, "=", "0u", _, "<", bound, _] = words[..] else {
        panic!("`{head}` does not count from zero")
    };
    let mut depth = 1;
    let closes = |letter| {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        depth == 0
    };
    let (body, after) = rest.split_once(closes).expect("the loop ends");
    let body = expand(body, source);
    let turns =
        (0..count(bound, source)).map(|at| format!("{{ const {variable} = {at}u;{body}}}\n"));
    [before, &String::from_iter(turns), &expand(after, source)].concat()
}

fn count(bound: &str, source: &str) -> u32 {
    let defined = source.split_once(&format!("const {bound} = "));
    let number = defined.and_then(|(_, rest)| rest.split_once("u;")).map_or(bound, |it| it.0);
    number.parse().unwrap_or_else(|_| panic!("`{bound}` is no plain number"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marked_loops_are_written_out_and_others_stay() {
        let kept = "for (var k = 0u; k < 9; k++) {f(i, j);}";
        let source = format!(
            "const N = 2u; @unroll for (var i = 0u; i < N; i++) {{\
             @unroll for (var j = 0u; j < 1; j++) {{{kept}}}}}end"
        );
        let turn = |i| format!("{{ const i = {i}u;{{ const j = 0u;{kept}}}\n}}\n");
        assert_eq!(unroll(&source), format!("const N = 2u; {}{}end", turn(0), turn(1)));
    }
}
