//! One decoded inference request, up to the bytes of its reply, whichever transport carried it.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::shared_memory::Window;
use crate::{
    base::{
        error::{Error, Kind, Result},
        request::Response,
        spec::Labels,
    },
    codec::{
        budget::Charge,
        chunks::Chunks,
        compression::Compression,
        kserve::{self, Infer, Output, OutputOptions, Reply, classify, json_writer, protobuf_writer, refusal},
    },
    graph::Service,
    os::access::Role,
    runtime::{Admission, Target},
    server::{state::ServerState, work},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Http,
    Unary,
    Streamed,
}

pub struct Encoded {
    pub body: Chunks,
    pub compression: Compression,
    /// Set if binary tensors follow the JSON.
    pub json_length: Option<usize>,
}

/// Every failure is counted and logged by the time this returns.
pub async fn serve(
    server: &ServerState,
    role: Role,
    mut admission: Admission,
    infer: &mut Infer,
    (form, accepted): (Form, Compression),
    mut charge: Charge,
) -> Result<Encoded> {
    let service = super::find(&server.runtime, &admission.take_routes(), &infer.model, &infer.version).cloned();
    let service = service.map_err(|error| server.refused(error, 0))?;
    // Only a repository's config can say how its queue takes a timeout.
    if let Some(micros) =
        Some(infer.request.context.queue_micros).filter(|&micros| micros > 0 && service.spec().config.is_none())
    {
        let own = admission.started + Duration::from_micros(micros.into());
        admission.deadline = Some(admission.deadline.map_or(own, |deadline| deadline.min(own)));
    }
    let refuse = |error: Error| {
        service.metrics.failed(error.kind, admission.started.elapsed());
        server.refused(error, 0)
    };
    if !infer.shared_feeds.is_empty() || infer.output_options.iter().any(|options| options.span.is_some()) {
        role.check_admin("shared memory").map_err(refuse)?;
    }
    let windows = output_windows(server, &service, infer).map_err(refuse)?;
    let sources = match infer.shared_feeds.is_empty() {
        true => Vec::new(),
        false => Box::pin(read_shared_feeds(server, &service, infer, &mut charge, admission.deadline))
            .await
            .map_err(refuse)?,
    };
    let response = server.runtime.infer(&admission, Target::Found(&service), &mut infer.request).await;
    let response = response.map_err(|error| reworded(error, &service, infer))?;
    infer.request.feeds.clear();

    let mut reply = reply(response, &service, infer);
    let is_batched = service.max_batch > 0;
    let classified = reply.outputs.iter().enumerate().filter(|(_, output)| output.options.classes > 0);
    let labels: Vec<(usize, Option<Labels>)> =
        classified.map(|(index, output)| (index, service.labels(&output.name).cloned())).collect();
    let is_slow = |options: &OutputOptions| {
        options.classes > 0 || (form == Form::Http && !options.is_binary && options.span.is_none())
    };
    let bytes = reply.outputs.iter().map(|output| output.tensor.data().memory()).sum();
    let heavy = work::is_heavy_to_write(bytes, reply.outputs.iter().any(|output| is_slow(&output.options)), accepted);
    let encode = move || {
        for source in &sources {
            // An input that the model passes through could be overwritten by another output.
            let lent = reply
                .outputs
                .iter_mut()
                .filter(|output| output.tensor.dtype().is_float() && source.holds(output.tensor.bytes()));
            lent.for_each(|output| output.tensor = output.tensor.detached());
            source.check()?;
        }
        for (index, labels) in labels {
            let Output { tensor, options, .. } = &mut reply.outputs[index];
            *tensor = classify::top(tensor, options.classes, is_batched, labels.as_deref().unwrap_or(&[]))?;
        }
        for (name, window) in windows {
            let output = reply.outputs.iter().find(|output| output.name == name);
            output.map_or(Ok(()), |output| window.write(&name, &output.tensor.data().packed()))?;
        }
        let (body, json_length) = match form {
            Form::Http => json_writer::write(&reply)?,
            _ => (protobuf_writer::write(&reply, form == Form::Streamed)?, None),
        };
        let (body, compression) = work::seal(body, accepted, charge);
        Ok(Encoded { body, compression, json_length })
    };
    work::run(heavy, admission.deadline, encode).await.map_err(|error| server.refused(error, 0))
}

/// Checks how the outputs are wanted before anything runs, and opens the shared memory that they go to.
fn output_windows(
    server: &ServerState,
    service: &Service,
    infer: &Infer,
) -> Result<Vec<(crate::base::tensor::Name, Window)>> {
    let mut windows = Vec::new();
    for (name, options) in infer.request.fetches.iter().zip(&infer.output_options) {
        if let Some(info) = service.signature.outputs.iter().find(|info| options.classes > 0 && info.name == *name) {
            classify::check_type(name, info.dtype)?;
        }
        if let Some(span) = &options.span {
            windows.push((name.clone(), server.regions.window(span)?));
        }
    }
    Ok(windows)
}

/// Returns the windows that were read. A large one of floats is lent rather than copied where that is safe: a run
/// outlasts its request's deadline, after which the client rightly writes there again.
async fn read_shared_feeds(
    server: &ServerState,
    service: &Service,
    infer: &mut Infer,
    charge: &mut Charge,
    deadline: Option<Instant>,
) -> Result<Vec<Window>> {
    let mut windows = Vec::new();
    for (position, span) in &infer.shared_feeds {
        let window = server.regions.window(span)?;
        let feed = &mut infer.request.feeds[*position];
        charge.add(window.size())?;
        windows.push(window.clone());
        let is_large = work::is_heavy_to_read(window.size(), false, Compression::None);
        let bytes = match is_large && feed.dtype.is_float() && service.bears_changing_floats() {
            true => Bytes::from_owner(window),
            false => work::run(is_large, deadline, move || window.copy()).await?,
        };
        kserve::fill(feed, bytes, charge)?;
    }
    Ok(windows)
}

fn reworded(error: Error, service: &Service, infer: &Infer) -> Error {
    // A tensor of Paddle's has two names, which only the reader's own message shows.
    let is_triton = error.kind == Kind::InvalidInput && service.spec().config.is_some();
    let message = is_triton.then(|| refusal::explain(&infer.model, &service.signature, &infer.request)).flatten();
    Error { message: message.unwrap_or(error.message), ..error }
}

/// Outputs go by the names that asked for them, in that order.
fn reply(response: Response, service: &Service, infer: &Infer) -> Reply {
    let fetches = &infer.request.fetches;
    let unasked = OutputOptions { is_binary: infer.is_binary, ..OutputOptions::default() };
    let mut outputs = response.into_outputs(|label, tensor| {
        let asked = fetches
            .iter()
            .position(|name| *name == label.alias)
            .or_else(|| fetches.iter().position(|name| *name == label.name));
        let (name, options) =
            asked.map_or((&label.alias, &unasked), |index| (&fetches[index], &infer.output_options[index]));
        Output { name: name.clone(), tensor, options: options.clone() }
    });
    if service.versions.len() > 1 {
        outputs.sort_by_key(|output| fetches.iter().position(|name| *name == output.name));
    }
    Reply { model: infer.model.clone(), version: service.spec().version, id: infer.id.clone(), outputs }
}
