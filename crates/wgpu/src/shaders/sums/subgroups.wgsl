// Gives the first of each `team` adjacent threads the sums of their terms.
fn team_sums(thread: u32, team: u32, terms: vec4<f32>) -> vec4<f32> {
    var sums = terms;
    for (var distance = team / 2; distance > 0; distance /= 2) {
        sums += subgroupShuffleXor(sums, distance);
    }
    return sums;
}
