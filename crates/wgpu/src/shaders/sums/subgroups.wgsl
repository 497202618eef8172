// Gives the first of each TEAM adjacent threads the sums of their terms.
fn team_sums(thread: u32, terms: vec4<f32>) -> vec4<f32> {
    var sums = terms;
    for (var distance = TEAM / 2; distance > 0; distance /= 2) {
        sums += subgroupShuffleXor(sums, distance);
    }
    return sums;
}
