//! KServe's inference call, whichever transport carried it.

use std::{mem::take, sync::Arc, time::Duration};

use bytes::Bytes;

use crate::{
    base::{
        details::ReplyDetails,
        error::{Error, Kind, Result, bail},
        request::{Request, Response},
        spec::Labels,
        tensor::{DType, Data, Name},
    },
    codec::{
        body_id::Place,
        budget::Charge,
        compression::Compression,
        kserve::{
            self, Infer, Output, OutputOptions, Reply, classify, json_reader, json_writer, protobuf_reader,
            protobuf_writer, refusal,
        },
        print_cost,
    },
    graph::Service,
    os::access::Role,
    runtime::{Routes, Runtime},
    server::{
        driver::{self, Call, Encoder, Protocol, Size},
        shared_memory::Window,
    },
};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Transport {
    /// `json_length` is set if binary tensors follow the request's JSON.
    Http {
        json_length: Option<usize>,
    },
    #[default]
    Grpc,
    GrpcStream,
}

#[derive(Default)]
pub struct KServe {
    transport: Transport,
    role: Role,
    /// After a failure, this has as much of the request's id and names as could be read.
    pub infer: Infer,
    /// The shared memory that outputs go to, by their names.
    windows: Vec<(Name, Window)>,
}

impl KServe {
    pub fn new(transport: Transport, role: Role) -> Self {
        Self { transport, role, ..Self::default() }
    }
}

impl Protocol for KServe {
    /// The length of an HTTP reply's JSON, if binary tensors follow it.
    type ReplyInfo = Option<usize>;

    /// A body with no JSON can be read only by the model's signature.
    fn resolves_first(&self) -> bool {
        self.transport == Transport::Http { json_length: Some(0) }
    }

    fn decodes_refused(&self) -> bool {
        self.transport == Transport::GrpcStream
    }

    fn names_service(&self) -> bool {
        !self.infer.model.is_empty()
    }

    fn kserve_id(&self) -> &str {
        &self.infer.id
    }

    fn resolve(&self, runtime: &Runtime, routes: &Routes) -> Result<Arc<Service>> {
        super::find(runtime, routes, &self.infer.model, &self.infer.version).cloned()
    }

    fn size(&self, length: usize) -> Size {
        match self.transport {
            Transport::Http { json_length } => Size { text: json_length.unwrap_or(length), ..Size::new(length, false) },
            _ => Size::new(length, false),
        }
    }

    fn decode(&mut self, body: Bytes, service: Option<&Service>, charge: &mut Charge) -> Result<Request> {
        let infer = &mut self.infer;
        match (self.transport, service) {
            (Transport::Http { .. }, Some(service)) => {
                let read = json_reader::read_raw(body, &service.signature, service.max_batch > 0)?;
                *infer = Infer { model: take(&mut infer.model), version: take(&mut infer.version), ..read };
            }
            (Transport::Http { json_length }, None) => json_reader::read(&body, json_length, infer, charge)
                .inspect_err(|error| infer.find_id(&body, Place::JsonKey("id"), error, charge))?,
            _ => protobuf_reader::read(&body, infer, charge)
                .inspect_err(|error| infer.find_id(&body, Place::ProtobufField(3), error, charge))?,
        }
        Ok(take(&mut infer.request))
    }

    /// Checks how the outputs are wanted before anything runs, and reads the inputs that are in shared memory.
    async fn prepare(&mut self, call: &mut Call<'_>) -> Result<()> {
        let Call { server, admission, service, request, .. } = call;
        // A repository's config says what the queue does at a timeout. With no such config, the timeout is a deadline.
        if request.context.queue_micros > 0 && service.spec().config.is_none() {
            let own = admission.started + Duration::from_micros(request.context.queue_micros.into());
            admission.deadline = Some(admission.deadline.map_or(own, |deadline| deadline.min(own)));
        }
        let Infer { shared_feeds, output_options, .. } = &self.infer;
        if !shared_feeds.is_empty() || output_options.iter().any(|options| options.span.is_some()) {
            self.role.check_admin("shared memory")?;
        }
        for (name, options) in request.fetches.iter().zip(output_options) {
            if let Some(info) = service.signature.outputs.iter().find(|info| options.classes > 0 && info.name == *name)
            {
                classify::check_type(name, info.dtype)?;
            }
            if let Some(span) = &options.span {
                if service.is_decoupled {
                    bail!(
                        InvalidInput,
                        "each answer of a decoupled model would overwrite '{name}'; take it without shared memory"
                    );
                }
                self.windows.push((name.clone(), server.regions.window(span)?));
            }
        }
        let on_device = self.windows.iter().filter(|(_, window)| window.is_on_device()).count();
        request.context.prefers_device = on_device == request.fetches.len().max(1) && service.may_answer_on_device();
        for (position, span) in shared_feeds {
            let window = call.server.regions.window(span)?;
            call.charge.add(window.size())?;
            let feed = &mut call.request.feeds[*position];
            let stays = window.is_on_device() && call.service.takes_device_inputs && feed.dtype != DType::String;
            let size = Size { waits: window.is_on_device(), ..Size::new(window.size(), false) };
            let read = move || {
                window.read().and_then(|mut data| if stays { Ok(data) } else { data.download().map(|()| data) })
            };
            let is_heavy = !stays && size.is_heavy_to_read(Compression::None);
            match Box::pin(driver::run(is_heavy, call.admission.deadline, read)).await? {
                Data::Dense(bytes) => kserve::fill(feed, bytes, &mut call.charge)?,
                on_device => feed.data = on_device,
            }
        }
        Ok(())
    }

    fn explain(&self, error: Error, call: &Call) -> Error {
        explain(error, &self.infer.model, call)
    }

    fn encoder(&mut self, response: Response, call: &Call) -> Result<(Size, impl Encoder<Option<usize>> + use<>)> {
        let service = &call.service;
        let transport = self.transport;
        let is_http = matches!(transport, Transport::Http { .. });
        let is_batched = service.max_batch > 0;
        let is_last = (transport == Transport::GrpcStream).then_some(call.is_last);
        let windows = take(&mut self.windows);
        let mut reply = reply(response, service, &call.request.fetches, &self.infer);
        let classified = reply.outputs.iter().enumerate().filter(|(_, output)| output.options.classes > 0);
        let labels: Vec<(usize, Option<Labels>)> =
            classified.map(|(index, output)| (index, service.labels(&output.name).cloned())).collect();
        let is_text = |Output { options, .. }: &Output| {
            options.classes > 0 || (is_http && !options.is_binary && options.span.is_none())
        };
        let bytes = reply.outputs.iter().map(|output| output.tensor.data().memory()).sum();
        let printed = reply.outputs.iter().filter(|output| is_text(output) && output.options.classes == 0);
        let size = Size::new(bytes, reply.outputs.iter().any(is_text))
            .printing(printed.map(|output| print_cost::in_json(&output.tensor)));
        let size = Size { waits: windows.iter().any(|(_, window)| window.is_on_device()), ..size };
        Ok((size, move || {
            for (index, labels) in labels {
                let Output { name, tensor, options, .. } = &mut reply.outputs[index];
                // A Python model may give another type than its config has.
                classify::check_type(name, tensor.dtype())?;
                *tensor = classify::top(tensor, options.classes, is_batched, labels.as_deref().unwrap_or(&[]))?;
            }
            for (name, window) in windows {
                let output = reply.outputs.iter().find(|output| output.name == name);
                output.map_or(Ok(()), |output| window.write(&name, &output.tensor))?;
            }
            if is_http {
                return json_writer::write(&reply);
            }
            Ok((protobuf_writer::write(&reply, is_last)?, None))
        }))
    }
}

/// Puts a misfit into Triton's words.
pub fn explain(error: Error, model: &str, Call { service, request, .. }: &Call) -> Error {
    // A Paddle service keeps the reader's own message, since only that shows both a tensor's name and its alias.
    let is_triton = error.kind == Kind::InvalidInput && service.spec().config.is_some();
    let message = is_triton.then(|| refusal::explain(model, &service.signature, request)).flatten();
    Error { message: message.unwrap_or(error.message), ..error }
}

/// Gives the outputs the names that asked for them, in the order of the `fetches`.
pub fn reply(mut response: Response, service: &Service, fetches: &[Name], infer: &Infer) -> Reply {
    let ReplyDetails { parameters, version } = response.details.take().map(|details| *details).unwrap_or_default();
    let unasked = OutputOptions { is_binary: infer.is_binary, ..OutputOptions::default() };
    let mut outputs = response.into_outputs(|label, tensor| {
        let position = |wanted: &Name| fetches.iter().position(|name| name == wanted);
        let asked = position(&label.alias).or_else(|| position(&label.name));
        let (name, options) =
            asked.map_or((&label.alias, &unasked), |index| (&fetches[index], &infer.output_options[index]));
        Output { name: name.clone(), tensor, options: options.clone() }
    });
    if service.versions.len() > 1 {
        outputs.sort_by_key(|output| fetches.iter().position(|name| *name == output.name));
    }
    let version = version.unwrap_or(service.spec().version);
    Reply { model: infer.model.clone(), version, id: infer.id.clone(), outputs, parameters }
}
