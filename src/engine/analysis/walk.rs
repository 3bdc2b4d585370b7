//! Visits each node once its inputs are known, through subgraphs and the model's own functions.

use std::{
    cell::{Cell, OnceCell},
    collections::{HashMap, VecDeque},
    rc::Rc,
};

use super::{
    Finding,
    declared::{self, Declared},
    onnx::{Abridged, Attribute, Function, Graph, Model, Node, Opset},
    rules::{self, Rule},
    size::Symbols,
    step::{NO_RULE, Outcome, Step, Stop, UNUSUAL, describe},
    value::{Content, Known, Value},
};

/// Subgraphs and functions may nest this deep, which bounds the stack.
const DEEPEST: usize = 32;
/// Loops and functions are visited repeatedly. This bounds the visits as a multiple of the model's size.
const MOST_PASSES: usize = 64;
const SPARE_VISITS: usize = 400_000;

/// The operators that cannot fail on any value, and so are no hazard when their values depend on the batch. Exporters
/// apply them to row numbers, and read only the result's shape.
const INFALLIBLE_OPERATORS: [&str; 8] = ["Add", "Cast", "Expand", "Identity", "Max", "Min", "Mul", "Unsqueeze"];

const TOO_DEEP: Stop = Stop::Unknown("is nested or repeated more than the analysis follows");
const UNDEFINED: Stop = Stop::Unknown("reads a tensor that nothing before it makes");

pub struct Walk<'m> {
    pub symbols: Symbols,
    fixed_rows: Option<i64>,
    opsets: &'m [Opset],
    /// The model's functions, by domain, name and overload.
    functions: HashMap<[&'m str; 3], &'m Function>,
    visits_left: Cell<usize>,
    /// The first node that could fail in one batch and not in another. Engines run it even if no output needs it.
    pub hazard: OnceCell<Rc<Finding>>,
}

/// The tensors of a graph or of a function's body.
struct Scope<'a> {
    /// The tensors by name. Each is `None` until the node that makes it has been visited.
    tensors: HashMap<&'a str, Option<Known>>,
    declared: Declared<'a>,
    /// For a subgraph, the scope that its node is in.
    around: Option<&'a Scope<'a>>,
    opsets: &'a [Opset],
    /// The attributes of the function call that this scope is inside.
    attributes: &'a [(&'a str, &'a Attribute)],
    depth: usize,
}

impl Scope<'_> {
    fn get(&self, name: &str) -> Option<Known> {
        self.tensors.get(name).map_or_else(|| self.around?.get(name), Clone::clone)
    }

    fn output(&self, name: &str) -> Known {
        self.get(name).unwrap_or_else(|| Err(Rc::new(Finding::Unknown(format!("nothing makes {name:?}")))))
    }
}

impl<'m> Walk<'m> {
    pub fn new(model: &'m Model, fixed_rows: Option<usize>) -> Self {
        let bodies = model.functions.iter().map(|function| &function.nodes);
        let once: usize = bodies.chain(model.graph.iter().map(|graph| &graph.nodes)).map(|nodes| work(nodes)).sum();
        let keyed = |own: &'m Function| ([own.domain.as_str(), own.name.as_str(), own.overload.as_str()], own);
        Self {
            symbols: Symbols::default(),
            fixed_rows: fixed_rows.map(|rows| rows as i64),
            opsets: &model.opsets,
            functions: model.functions.iter().map(keyed).collect(),
            visits_left: Cell::new(once * MOST_PASSES + SPARE_VISITS),
            hazard: OnceCell::new(),
        }
    }

    /// Returns what is known of the main graph's `outputs`. `inputs` replace any weights of the same name.
    pub fn main(&self, graph: &Graph, inputs: Vec<(&str, Known)>, outputs: &[&str]) -> Vec<Known> {
        let mut scope = Scope {
            tensors: HashMap::new(),
            declared: declared::in_main_graph(graph),
            around: None,
            opsets: self.opsets,
            attributes: &[],
            depth: 0,
        };
        self.enter(graph, inputs, &mut scope);
        outputs.iter().map(|name| scope.output(name)).collect()
    }

    fn enter<'a>(&self, graph: &'a Graph, inputs: Vec<(&'a str, Known)>, scope: &mut Scope<'a>) {
        let dense = graph.weights.iter().map(|Abridged(own)| (&*own.name, Value::of_weight(own, &self.symbols)));
        let sparse = graph.sparse_weights.iter();
        let sparse = sparse.filter_map(|own| Some((&*own.values.as_ref()?.0.name, Value::of_sizes(&own.dims))));
        let weights = dense.chain(sparse).map(|(name, value)| (name, Ok(Rc::new(value))));
        scope.tensors.extend(weights.map(|(name, known)| (name, Some(known))));
        inputs.into_iter().for_each(|(name, known)| self.define(name, known, scope));
        self.visit_all(&graph.nodes, scope);
    }

    fn define<'a>(&self, name: &'a str, known: Known, scope: &mut Scope<'a>) {
        let known = match scope.declared.get(name) {
            Some(shape) => known.and_then(|value| {
                let checked = declared::check(shape, &value, self.fixed_rows, &self.symbols);
                checked.map(|()| value).map_err(|stop| stop.at(|| format!("tensor {name:?}")))
            }),
            None => known,
        };
        scope.tensors.insert(name, Some(known));
    }

    fn spend(&self, visits: usize) -> Outcome<()> {
        let left = self.visits_left.get().checked_sub(visits);
        self.visits_left.set(left.unwrap_or(0));
        left.map(drop).ok_or(TOO_DEEP)
    }

    /// Visits each node after those that make its inputs, since engines accept nodes in any order.
    fn visit_all<'a>(&self, nodes: &'a [Node], scope: &mut Scope<'a>) {
        let made = |node: &'a Node| node.outputs.iter().filter(|name| !name.is_empty());
        scope.tensors.extend(nodes.iter().flat_map(made).map(|name| (name.as_str(), None)));
        let mut ready: VecDeque<(&Node, usize)> = nodes.iter().map(|node| (node, 0)).collect();
        let mut waiting: HashMap<&str, Vec<(&Node, usize)>> = HashMap::new();
        while let Some((node, checked)) = ready.pop_front() {
            let is_pending = |place: &usize| matches!(scope.tensors.get(&*node.inputs[*place]), Some(None));
            if let Some(place) = (checked..node.inputs.len()).find(is_pending) {
                waiting.entry(&node.inputs[place]).or_default().push((node, place));
                continue;
            }
            let outputs = self.visit(node, scope).map_err(|stop| stop.at(|| describe(node)));
            for (place, name) in node.outputs.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
                let known = match &outputs {
                    Ok(all) => all.get(place).cloned().unwrap_or_else(|| Err(UNUSUAL.at(|| describe(node)))),
                    Err(finding) => Err(finding.clone()),
                };
                match known.as_ref().map(|value| &value.content) {
                    Ok(Content::Mixed(_)) if INFALLIBLE_OPERATORS.contains(&&*node.operator) => {}
                    Ok(Content::Mixed(finding)) | Err(finding) => _ = self.hazard.set(finding.clone()),
                    Ok(_) => {}
                }
                self.define(name, known, scope);
                waiting.remove(name.as_str()).into_iter().flatten().for_each(|next| ready.push_front(next));
            }
        }
    }

    fn visit(&self, node: &Node, scope: &Scope) -> Outcome<Vec<Known>> {
        self.spend(1 + node.inputs.len() + node.outputs.len())?;
        if scope.depth > DEEPEST {
            return Err(TOO_DEEP);
        }
        let input = |name: &String| if name.is_empty() { Ok(None) } else { scope.get(name).map(Some).ok_or(UNDEFINED) };
        let inputs: Vec<Option<Known>> = node.inputs.iter().map(input).collect::<Outcome<_>>()?;
        let attributes = resolve(node, scope)?;
        // ONNX Runtime runs a function's body under the model's operator sets, but the standard says to use the
        // function's own. So the version counts only if both agree.
        let version = version_of(&node.domain, scope.opsets.iter().chain(self.opsets));
        if let Some(function) = self.functions.get(&[node.domain.as_str(), &node.operator, &node.overload]) {
            // An engine runs its own operator in place of a function of the same name.
            let is_shadowed = rules::is_built_in(&node.domain);
            return if is_shadowed { Err(UNUSUAL) } else { self.call(function, inputs, attributes, scope) };
        }

        let rule = rules::find(&node.domain, &node.operator, version);
        let mixed_values = inputs.iter().flatten().flatten().filter_map(|value| match &value.content {
            Content::Mixed(finding) if rule.is_none() => Some(finding),
            _ => None,
        });
        let findings = inputs.iter().flatten().filter_map(|known| known.as_ref().err()).chain(mixed_values);
        if let Some(finding) = Finding::most_severe(findings) {
            return Err(Stop::Inherited(finding.clone()));
        }
        let is_given = |value: &Rc<Value>| !matches!(value.content, Content::Absent);
        let inputs: Vec<_> = inputs.into_iter().map(|input| input?.ok().filter(is_given)).collect();
        let mut sizes = inputs.iter().flatten().flat_map(|input| input.dims.iter().flatten());
        let is_in_doubt = sizes.any(|size| self.symbols.is_doubted(size));
        let step = Step::new((node, version), attributes, inputs, &self.symbols, self.fixed_rows);
        let rule = rule.ok_or(NO_RULE)?;
        let apply = || self.apply(rule, &step, scope);
        if is_in_doubt { self.symbols.doubting(apply) } else { apply() }
    }

    fn apply(&self, rule: Rule, step: &Step, scope: &Scope) -> Outcome<Vec<Known>> {
        let outputs = match rule {
            Rule::Nested(rule) => return rule(step, &|graph, inputs| self.subgraph(graph, inputs, scope)),
            Rule::Random(rule) => step.finish(rule(step)?)?,
            Rule::Pure(rule) => match rule(step).and_then(|outputs| step.finish(outputs)) {
                // Whatever a pure operator makes of shared inputs is shared.
                Err(_) if step.has_only_shared_inputs() => vec![Value::unranked(); step.node.outputs.len()],
                outputs => outputs?,
            },
        };
        Ok(outputs.into_iter().map(|value| Ok(Rc::new(value))).collect())
    }

    fn subgraph(&self, graph: &Graph, inputs: Vec<Value>, around: &Scope) -> Outcome<Vec<Known>> {
        self.spend(1 + entries(graph))?;
        if graph.inputs.len() != inputs.len() {
            return Err(UNUSUAL);
        }
        let inputs = graph.inputs.iter().zip(inputs).map(|(port, value)| (&*port.name, Ok(Rc::new(value))));
        let mut scope = Scope {
            tensors: HashMap::new(),
            declared: declared::in_subgraph(graph),
            around: Some(around),
            depth: around.depth + 1,
            ..*around
        };
        self.enter(graph, inputs.collect(), &mut scope);
        Ok(graph.outputs.iter().map(|port| scope.output(&port.name)).collect())
    }

    fn call<'a>(
        &self,
        function: &'a Function,
        inputs: Vec<Option<Known>>,
        given: Vec<(&'a str, &'a Attribute)>,
        caller: &Scope,
    ) -> Outcome<Vec<Known>> {
        self.spend(function.inputs.len() + function.declarations.len() + function.defaults.len())?;
        let defaults = function.defaults.iter().map(|Abridged(own)| (&*own.name, own));
        let attributes: Vec<_> = defaults.chain(given).collect();
        let mut inputs = inputs.into_iter();
        let absent = || Ok(Rc::new(Value::unranked().with(Content::Absent)));
        let bound = function.inputs.iter().map(|name| (&**name, Some(inputs.next().flatten().unwrap_or_else(absent))));
        let mut scope = Scope {
            tensors: bound.collect(),
            declared: declared::of_ports(&function.declarations),
            around: None,
            opsets: &function.opsets,
            attributes: &attributes,
            depth: caller.depth + 1,
        };
        self.visit_all(&function.nodes, &mut scope);
        Ok(function.outputs.iter().map(|name| scope.output(name)).collect())
    }
}

/// Returns the node's attributes, with each reference replaced by the attribute of the enclosing function call.
fn resolve<'a>(node: &'a Node, scope: &Scope<'a>) -> Outcome<Vec<(&'a str, &'a Attribute)>> {
    let mut attributes = Vec::new();
    for Abridged(own) in &node.attributes {
        let referred = scope.attributes.iter().rfind(|entry| entry.0 == own.reference).map(|entry| entry.1);
        match referred {
            _ if own.reference.is_empty() => attributes.push((&*own.name, own)),
            // A graph that is passed in reads the caller's tensors, which the function's scope does not have.
            Some(referred) if referred.graph.is_some() => return Err(UNUSUAL),
            referred => attributes.extend(referred.map(|referred| (&*own.name, referred))),
        }
    }
    Ok(attributes)
}

/// Returns the domain's operator set version, or 0 if it is not imported or is imported in two versions.
fn version_of<'a>(domain: &str, opsets: impl Iterator<Item = &'a Opset>) -> i64 {
    let is_same = |opset: &&Opset| rules::canonical(&opset.domain) == rules::canonical(domain);
    let mut versions = opsets.filter(is_same).map(|opset| opset.version);
    versions.next().filter(|&first| versions.all(|other| other == first)).unwrap_or(0)
}

/// Returns the work of entering a subgraph, without that of its nodes.
fn entries(graph: &Graph) -> usize {
    graph.weights.len() + graph.inputs.len() + graph.outputs.len() + graph.declarations.len()
}

/// Returns the work of one visit to each of these nodes, and to those of their subgraphs.
fn work(nodes: &[Node]) -> usize {
    let subgraphs = nodes.iter().flat_map(|node| &node.attributes).filter_map(|attribute| attribute.0.graph.as_ref());
    let own: usize = nodes.iter().map(|node| 1 + node.inputs.len() + node.outputs.len()).sum();
    own + subgraphs.map(|graph| entries(graph) + work(&graph.nodes)).sum::<usize>()
}
