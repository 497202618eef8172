// Scales logits, and then limits them with a tanh if there is a cap.

var<immediate> p: SoftcapParams;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < p.vocabulary {
        let at = p.logits + id.y * p.vocabulary + id.x;
        var logit = scratch[at] * p.scale;
        // A clamp may hide a NaN, which is how the engine learns of damaged weights.
        let finite = (bitcast<u32>(logit) & 0x7fffffffu) < 0x7f800000u;
        if p.cap != 0 && finite {
            // Metal's tanh overflows on large arguments.
            logit = p.cap * tanh(clamp(logit / p.cap, -15.0, 15.0));
        }
        scratch[at] = logit;
    }
}
