//! Tests what flags cannot set up: a spec that changes while serving, and two runtimes in one process.

use super::*;
use crate::{
    base::{
        request::{Feed, Request},
        spec::DEFAULT_SERVICE,
        tensor::{DType, Tensor},
    },
    config::{self, flags::Flags},
};

fn example() -> config::Config {
    let mut report = Report::default();
    let config = config::load(&Flags::parse(&["--flagfile=conf/proj.conf".into()], &mut report), &[], &mut report);
    assert_eq!(report.errors, []);
    config
}

fn price(runtime: &Runtime) -> Result<f32, Kind> {
    let feed = Feed::of("x", &Tensor::from_values(DType::F32, &[1, 13], [0.0; 13]));
    let admission = runtime.admit(None).unwrap();
    let mut request = Request { feeds: vec![feed], ..Request::default() };
    let service = runtime.routes().service(DEFAULT_SERVICE).map_err(|error| error.kind)?.clone();
    let answer = runtime.infer(&admission, &service, &mut request);
    let response =
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(answer).map_err(|error| error.kind)?;
    Ok(response.outputs[0].tensors[0].tensor.values().next().unwrap() as f32)
}

#[test]
fn models_come_and_go_in_one_runtime_while_another_serves() {
    let config::Config { spec, tools, .. } = example();
    let [changing, steady] = [tools.clone(), tools]
        .map(|tools| Runtime::new(ThreadPool::start().unwrap(), tools, spec.engines, OpTypes::default(), None));
    steady.apply(spec.clone(), &[]).unwrap();
    assert_eq!(price(&changing), Err(Kind::NoService));

    changing.apply(spec.clone(), &[]).unwrap();
    let version = |runtime: &Runtime| {
        Arc::downgrade(runtime.live_routes.routes.load().models.values().next().unwrap().version.as_ref().unwrap())
    };
    let first = version(&changing);
    changing.apply(spec.clone(), &[]).unwrap();
    assert!(first.ptr_eq(&version(&changing)), "an unchanged model was loaded again");

    let mut wrong = spec;
    wrong.models[0].source = crate::base::spec::Source::Files("conf/general_infer_0".into());
    assert!(changing.apply(wrong, &[]).unwrap_err()[0].message.contains("holds no model"));
    assert_eq!(price(&changing), Ok(22.738298));

    changing.apply(Spec::default(), &[]).unwrap();
    changing.ended.lock().clear();
    assert_eq!((price(&changing), first.strong_count()), (Err(Kind::NoService), 0));
    assert_eq!(price(&steady), Ok(22.738298));
}
