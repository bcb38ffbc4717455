//! Writes slices into a new Job's template, for programs such as Kueue that count its requests.

use serde_json::Value;

use crate::webhook::{
    compat,
    context::{Context, Outcome},
    pod::{checks, per_pod, slices},
};

pub fn admit(context: &Context, job: &mut Value, _: Option<&Value>) -> Outcome {
    let Some(template) = job.pointer_mut("/spec/template") else {
        return Ok(Vec::new());
    };
    let warnings = compat::translate(&context.settings.compat, template)?;
    per_pod::fill_defaults(context, template)?;
    // The validating handler for templates gives the warnings of these checks.
    let checked = checks::check(context, template)?;
    slices::write(template, &checked.spec, &checked.request, context);
    Ok(warnings)
}
