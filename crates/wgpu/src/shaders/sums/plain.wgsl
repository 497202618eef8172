var<workgroup> team_terms: array<vec4<f32>, THREADS>;

// Gives the first of each `team` adjacent threads the sums of their terms.
fn team_sums(thread: u32, team: u32, terms: vec4<f32>) -> vec4<f32> {
    workgroupBarrier();
    team_terms[thread] = terms;
    workgroupBarrier();
    var sums = terms;
    for (var member = 1u; member < team && thread % team == 0; member++) {
        sums += team_terms[thread + member];
    }
    return sums;
}
