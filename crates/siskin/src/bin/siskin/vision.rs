//! Makes sure that a model has its vision encoder, and offers to fetch it.

use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use siskin::{PartSource, Sight, Store};

use crate::progress::PullDisplay;
use crate::{Result, models};

/// A download ends early once `stop` is set.
pub fn provide(path: &Path, quiet: bool, stop: &AtomicBool) -> Result {
    let store = models::store_for(&path.to_string_lossy())?;
    let name = store.name_at(path);
    match store.abilities(path)?.sight {
        Sight::Blind => Err(format!(
            "{name} cannot take images. Use a model that can, such as gemma4 or qwen3.6."
        )),
        Sight::NotInstalled if !store.list().into_iter().flatten().any(|it| it.name == name) => {
            Err(format!(
                "{name} has no vision encoder. Put its mmproj file beside it, or install both with \
                 `siskin pull {name} --vision=SOURCE`."
            ))
        }
        Sight::NotInstalled if agrees(&name)? => {
            let mut display = PullDisplay::new("the vision encoder", quiet);
            return Ok(store.pull_vision(&name, &PartSource::Usual, |progress| {
                match stop.load(Ordering::Relaxed) {
                    true => ControlFlow::Break(()),
                    false => display.show(progress),
                }
            })?);
        }
        Sight::NotInstalled => Err(format!(
            "{name} needs its vision encoder for images. Add it with `siskin pull {name} --vision`."
        )),
        _ => Ok(()),
    }
    .map_err(Into::into)
}

/// A script is never asked.
fn agrees(name: &str) -> io::Result<bool> {
    if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return Ok(false);
    }
    let listed = Store::catalog().into_iter().find(|model| model.name == name);
    let size = listed.and_then(|model| model.vision_bytes).map(models::size);
    let size = size.map(|size| format!(" of {size}")).unwrap_or_default();
    write!(
        io::stderr(),
        "For images, {name} needs its vision encoder{size}. Fetch it now? [y/N] "
    )?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&&*answer.trim().to_lowercase()))
}
