//! What Ollama's clients ask of a model before they use it.

use siskin_model::{Reasoning, Spec};
use siskin_server::app::Description;
use siskin_store::Location;
use siskin_text::Text;

use super::abilities::fit;
use super::loader::{Loader, Selection};
use super::previews::Previews;
use crate::advice::Internal;
use crate::files::reading_bytes;
use crate::load::Described;
use crate::{Abilities, Result, Sight};

/// A model that is not loaded is read and planned, and stays unloaded.
pub fn describe(
    loader: &Loader,
    previews: &mut Previews,
    selection: &Selection,
) -> Result<Description> {
    let mut residents = loader.residents().into_iter().map(|it| it.0);
    if let Some(it) = residents.find(|it| it.selection.name == selection.name) {
        let spec = it.described.lock().spec.clone();
        return Ok(description(
            &spec,
            &it.model.served.preparer.text,
            it.plan.context,
            it.plan.vision,
            &it.selection,
        ));
    }
    drop(residents);
    let reserve = || loader.reserve("reading that model", reading_bytes(&selection.path));
    let abilities = reserve().and_then(|_memory| Abilities::read(&selection.path))?;
    let selection = &Selection { options: fit(&selection.options, abilities), ..selection.clone() };
    let context = previews.plan(loader, selection)?["context"].as_u64().unwrap_or_default();
    let (_memory, sight) = (reserve()?, abilities.sight);
    let described = Described::at(&Location::at(&selection.path).map_err(Internal::public)?)?;
    Ok(description(&described.spec, &described.text?, context as usize, sight, selection))
}

fn description(
    spec: &Spec,
    text: &Text,
    context: usize,
    sight: Sight,
    selection: &Selection,
) -> Description {
    let writes = spec.embedder.is_none();
    let capabilities = [
        ("completion", writes),
        ("embedding", !writes),
        ("vision", matches!(sight, Sight::NotLoaded | Sight::Loaded)),
        ("tools", writes && text.dialect().is_some()),
        ("insert", writes && text.can_infill()),
        ("thinking", writes && text.reasoning != Reasoning::None),
    ];
    Description {
        family: spec.family.into(),
        context,
        hidden_size: spec.hidden_size,
        layers: spec.layers.len(),
        template: text.template.as_ref().map_or("", |it| it.source()).into(),
        system: selection.options.system.clone(),
        capabilities: capabilities.into_iter().filter(|it| it.1).map(|it| it.0).collect(),
    }
}
