//! Reads and checks `ensemble_scheduling`, and orders its steps by the tensors that they need.

use std::collections::{BTreeMap, BTreeSet};

use super::{folder, reader::Reader};
use crate::base::{
    error::list,
    proto::inference::model_config::SchedulingChoice,
    spec::{EnsembleSpec, PortSpec, StepSpec},
    tensor::Name,
};

impl Reader<'_> {
    pub fn ensemble(&mut self, inputs: Vec<PortSpec>, outputs: Vec<PortSpec>) -> Option<EnsembleSpec> {
        let config = self.config.clone();
        let place = self.place.nth("ensemble_scheduling", 0);
        let scheduling = match config.scheduling_choice {
            Some(SchedulingChoice::EnsembleScheduling(scheduling)) if !scheduling.step.is_empty() => scheduling,
            _ => {
                self.error("platform", "an ensemble needs `ensemble_scheduling` with a `step`, and no other scheduler");
                return None;
            }
        };
        if !["", "ensemble"].contains(&&*config.platform) || !config.backend.is_empty() {
            self.error("platform", "an ensemble has `platform: \"ensemble\"` and no `backend`");
        }
        self.config.platform = "ensemble".into();
        let of_members = [
            ("instance_group", !config.instance_group.is_empty()),
            ("optimization", config.optimization.is_some()),
            ("model_warmup", !config.model_warmup.is_empty()),
            ("parameters", !config.parameters.is_empty()),
            ("model_operations", config.model_operations.is_some()),
            ("batch_input", !config.batch_input.is_empty()),
            ("batch_output", !config.batch_output.is_empty()),
        ];
        self.inert(self.place, &of_members, "an ensemble runs nothing itself; set it on its members");
        let reason = "a request runs each step once";
        self.inert(place, &[("max_inflight_requests", scheduling.max_inflight_requests > 0)], reason);
        if inputs.is_empty() || outputs.is_empty() || inputs.iter().chain(&outputs).any(PortSpec::is_partial) {
            self.error("input", "an ensemble lists each `input` and `output` with its `name`, `data_type` and `dims`");
        }

        let pairs =
            |map: &BTreeMap<String, String>| map.iter().map(|(own, shared)| (own.into(), shared.into())).collect();
        let mut steps = Vec::new();
        for (index, step) in scheduling.step.iter().enumerate() {
            let place = place.nth("step", index);
            let service = Name::from(&step.model_name);
            let origin = place.at("model_name");
            self.report.keep(folder::check_name(&service).map_err(|error| origin.locate(error.about("`model_name`"))));
            if step.input_map.is_empty() || step.output_map.is_empty() {
                self.report.error(&origin, format!("step {service:?} needs an `input_map` and an `output_map`"));
            }
            let reason = "names are unique across repositories";
            self.inert(place, &[("model_namespace", !step.model_namespace.is_empty())], reason);
            let version = u64::try_from(step.model_version).ok().filter(|&version| version > 0);
            let [inputs, outputs] = [&step.input_map, &step.output_map].map(pairs);
            steps.push(StepSpec { service, version, inputs, outputs, origin });
        }
        self.check_tensors(&inputs, &outputs, &steps);
        let stages = self.report.errors.is_empty().then(|| self.order(&inputs, steps))??;
        Some(EnsembleSpec { inputs, outputs, max_batch: self.max_batch(), stages })
    }

    /// Checks that each tensor has exactly one source, and that something uses it.
    fn check_tensors(&mut self, inputs: &[PortSpec], outputs: &[PortSpec], steps: &[StepSpec]) {
        let given = inputs.iter().map(|port| (&port.name, &port.origin));
        let made = || steps.iter().flat_map(|step| step.outputs.iter().map(|pair| (&pair.1, &step.origin)));
        let taken = || steps.iter().flat_map(|step| step.inputs.iter().map(|pair| (&pair.1, &step.origin)));
        let mut known: BTreeSet<&Name> = BTreeSet::new();
        for (name, at) in given.chain(made()) {
            if !known.insert(name) {
                let problem = format!("the tensor {name:?} is made twice; give one another name in its `output_map`");
                self.report.error(at, problem);
            } else if taken().all(|used| used.0 != name) && outputs.iter().all(|port| port.name != *name) {
                let advice = "remove it, or make it the value of an `input_map`";
                self.report.error(at, format!("nothing uses the tensor {name:?}; {advice}"));
            }
        }
        for (name, at) in taken().filter(|used| !known.contains(used.0)) {
            let advice = "in a map, the key is the member's name for a tensor and the value is the ensemble's";
            self.report.error(at, format!("nothing makes the tensor {name:?}; there are {}; {advice}", list(&known)));
        }
        for port in outputs.iter().filter(|port| made().all(|each| *each.0 != port.name)) {
            let problem = format!("no step makes the output {:?}; make it the value of an `output_map`", port.name);
            self.report.error(&port.origin, problem);
        }
    }

    fn order(&mut self, inputs: &[PortSpec], mut waiting: Vec<StepSpec>) -> Option<Vec<Vec<StepSpec>>> {
        let mut known: BTreeSet<Name> = inputs.iter().map(|port| port.name.clone()).collect();
        let mut stages = Vec::new();
        while !waiting.is_empty() {
            let stage: Vec<StepSpec> =
                waiting.extract_if(.., |step| step.inputs.iter().all(|pair| known.contains(&pair.1))).collect();
            if stage.is_empty() {
                let names = list(waiting.iter().map(|step| &step.service));
                let problem = format!("the steps {names} wait for each other's outputs; break the circle");
                self.report.error(&waiting[0].origin, problem);
                return None;
            }
            known.extend(stage.iter().flat_map(|step| &step.outputs).map(|pair| pair.1.clone()));
            stages.push(stage);
        }
        Some(stages)
    }
}
