//! About the least that Tokio, hyper and ONNX Runtime can cost: KServe's messages with no validation, limit or metric.

use std::{convert::Infallible, sync::mpsc};

use bytes::{BufMut, Bytes};
use http::{HeaderMap, HeaderValue, Request, Response, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::{net::TcpListener, sync::oneshot};

use crate::{Result, engine::Linear};

#[derive(serde::Deserialize)]
struct JsonRequest {
    inputs: Vec<JsonInput>,
}

#[derive(serde::Deserialize)]
struct JsonInput {
    data: Vec<f32>,
}

#[derive(Message)]
struct GrpcRequest {
    #[prost(bytes = "bytes", repeated, tag = "7")]
    raw_input_contents: Vec<Bytes>,
}

#[derive(Message)]
struct GrpcReply {
    #[prost(message, repeated, tag = "5")]
    outputs: Vec<GrpcOutput>,
    #[prost(bytes = "vec", repeated, tag = "6")]
    raw_output_contents: Vec<Vec<u8>>,
}

#[derive(Message)]
struct GrpcOutput {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    datatype: String,
    #[prost(int64, repeated, tag = "3")]
    shape: Vec<i64>,
}

#[derive(Clone)]
enum Model {
    InPlace(&'static Linear),
    Batched(mpsc::Sender<(Vec<f32>, oneshot::Sender<f32>)>),
}

impl Model {
    fn batched(engine: &'static Linear) -> Self {
        let (sender, queue) = mpsc::channel::<(Vec<f32>, oneshot::Sender<f32>)>();
        std::thread::spawn(move || {
            while let Ok(first) = queue.recv() {
                let (rows, callers): (Vec<_>, Vec<_>) = [first].into_iter().chain(queue.try_iter().take(31)).unzip();
                callers
                    .into_iter()
                    .zip(engine.run(&mut rows.concat()))
                    .for_each(|(caller, price)| _ = caller.send(price));
            }
        });
        Self::Batched(sender)
    }

    async fn price(&self, mut row: Vec<f32>) -> Result<f32> {
        match self {
            Self::InPlace(engine) => Ok(engine.run(&mut row)[0]),
            Self::Batched(queue) => {
                let (caller, answer) = oneshot::channel();
                queue.send((row, caller))?;
                Ok(answer.await?)
            }
        }
    }

    async fn json(self, request: Request<Incoming>) -> Result<Response<Full<Bytes>>> {
        let mut request: JsonRequest = serde_json::from_slice(&request.collect().await?.to_bytes())?;
        let price = self.price(request.inputs.remove(0).data).await?;
        let body = format!(r#"{{"outputs":[{{"name":"price","datatype":"FP32","shape":[1,1],"data":[{price}]}}]}}"#);
        Ok(Response::builder().header(CONTENT_TYPE, "application/json").body(body.into())?)
    }

    async fn grpc(
        self,
        request: Request<Incoming>,
    ) -> Result<Response<impl hyper::body::Body<Data = Bytes, Error = Infallible>>> {
        let request = GrpcRequest::decode(request.collect().await?.to_bytes().slice(5..))?;
        let row = request.raw_input_contents[0].as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        let reply = GrpcReply {
            outputs: vec![GrpcOutput { name: "price".into(), datatype: "FP32".into(), shape: vec![1, 1] }],
            raw_output_contents: vec![self.price(row).await?.to_le_bytes().into()],
        };
        let mut body = Vec::with_capacity(64);
        body.put_uint(reply.encoded_len() as u64, 5);
        reply.encode(&mut body)?;
        let status =
            HeaderMap::from_iter([(http::HeaderName::from_static("grpc-status"), HeaderValue::from_static("0"))]);
        let body = Full::from(body).with_trailers(std::future::ready(Some(Ok(status))));
        Ok(Response::builder().header(CONTENT_TYPE, "application/grpc").body(body)?)
    }
}

pub async fn serve(port: u16, is_grpc: bool, is_in_place: bool, engine: &'static Linear) -> Result<()> {
    let model = if is_in_place { Model::InPlace(engine) } else { Model::batched(engine) };
    let listener = TcpListener::bind(("127.0.0.1", port)).await?;
    loop {
        let stream = listener.accept().await?.0;
        let model = model.clone();
        stream.set_nodelay(true)?;
        if is_grpc {
            let service = service_fn(move |request| model.clone().grpc(request));
            tokio::spawn(http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service));
        } else {
            let service = service_fn(move |request| model.clone().json(request));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    }
}
