//! What Ollama's clients ask of a model before they use it.

use siskin_model::{Reasoning, Spec};
use siskin_server::app::Description;
use siskin_store::Location;
use siskin_text::Text;

use super::loader::{Loader, Selection};
use super::previews::Previews;
use crate::Result;
use crate::advice::Internal;
use crate::files::reading_bytes;
use crate::load::Described;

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
            &it.selection,
        ));
    }
    drop(residents);
    let context = previews.plan(loader, selection)?["context"].as_u64().unwrap_or_default();
    let _memory = loader.reserve("reading that model", reading_bytes(&selection.path))?;
    let described = Described::at(&Location::at(&selection.path).map_err(Internal::public)?)?;
    Ok(description(&described.spec, &described.text?, context as usize, selection))
}

fn description(spec: &Spec, text: &Text, context: usize, selection: &Selection) -> Description {
    let capabilities = [
        ("completion", true),
        ("tools", text.dialect().is_some()),
        ("insert", text.can_infill()),
        ("thinking", text.reasoning != Reasoning::None),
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
