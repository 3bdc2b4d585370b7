//! The walk through a graph, and what is said of its outputs. Each rule's cases are beside the rule.

use super::{
    Finding, Flow, Model,
    notation::{Case, check},
};

fn flows(text: &str) -> Vec<Result<Flow, Finding>> {
    Case::parse(text).follow(Model::follow_rows)
}

#[test]
fn only_listed_operators_versions_inputs_and_outputs_pass() {
    check(
        &[],
        "x[N,4]; Relu(my.Custom(x)) => unknown
        x[N,4]; Add(x, RandomUniform<shape={4}>()) => unknown
        opset 6 x[N,4]; Relu(x) => unknown
        opset 99 x[N,4]; Relu(x) => unknown
        x[N,4]; Relu(x, x) => unknown
        x[N,4]; a b = Relu(x) => [N,4] unknown
        x[N,4]; Relu(nothing) => unknown
        x[N,4]; a = Relu(a) => unknown
        x[N,4]; Add(my.Custom(x), Softmax<axis=0>(x)) => mixed
        x[N,4]; my.Custom(Mul(x, Cast<to=1>(Size(x)))) => mixed
        x[N,4]; b = Relu(a); a = Neg(x); Abs(b) => [N,4]",
    );
}

#[test]
fn functions_are_followed_with_the_attributes_of_each_call() {
    check(
        &[],
        "fn my.F (a: b = Softmax<axis=@along>(a) -> b) x[N,4]; my.F<along=1>(x) => [N,4]
        fn my.F (a: b = Softmax<axis=@along>(a) -> b) x[N,4]; my.F<along=0>(my.F<along=1>(x)) => mixed
        fn my.F (a low: b = Clip(a, low) -> b) x[N,4]; my.F(x) => [N,4]
        fn my.F (a: b = Add(a, x) -> b) x[N,4]; my.F(x) => unknown
        fn Softmax (a: b = Relu(a) -> b) x[N,4]; Softmax<axis=0>(x) => unknown
        fn my.F (a: b = my.F(my.F(a)) -> b) x[N,4]; my.F(x) => unknown",
    );
}

#[test]
fn an_output_says_where_its_rows_are() {
    assert_eq!(flows("x[N,4]; Relu(x)"), [Ok(Flow::Rows)]);
    assert_eq!(flows("x[N,4]; Reshape(x, {-1})"), [Ok(Flow::Along(0))]);
    assert_eq!(flows("x[N,4]; Transpose(x)"), [Ok(Flow::Along(1))]);
    assert_eq!(flows("x[N,?]; Shape<start=1>(x)"), [Ok(Flow::Shared)]);
    let mixed = |text: &str| [Err(Finding::Mixed(text.into()))];
    assert_eq!(flows("x[N,4]; y = Reshape(Transpose(x), {-1})"), mixed("output \"y\" interleaves the rows"));
    assert_eq!(flows("x[N,4]; y = Shape(x)"), mixed("output \"y\" uses the number of rows as a value"));
    assert_eq!(
        flows("x[N,4]; top = ReduceMax(x); Div(x, top)"),
        mixed("the ReduceMax node that makes \"top\" works across the rows")
    );
}

#[test]
fn a_node_that_no_output_needs_still_counts_if_it_could_fail() {
    let reason = "the Gather node that makes \"second\" chooses among the rows, and runs although no output needs it";
    assert_eq!(flows("x[N,4]; second = Gather(x, 1); Relu(x)"), [Err(Finding::Unknown(reason.into()))]);
    assert!(flows("x[N,4] w[9]; unused = Gather(w, Size(x)); Relu(x)")[0].is_err());
    assert_eq!(flows("x[N,4]; unused = Max(x, Size(x)); Relu(x)"), [Ok(Flow::Rows)]);
}

#[test]
fn a_long_graph_in_reverse_order_needs_no_deep_stack() {
    let mut case = Case::parse(&format!("x[N,4]; {}", "Relu(x); ".repeat(50_000) + "Relu(x)"));
    let nodes = &mut case.model.graph.as_mut().unwrap().nodes;
    for place in 1..nodes.len() {
        nodes[place].inputs = nodes[place - 1].outputs.clone();
    }
    nodes.reverse();
    assert_eq!(case.outcome(), "[N,4]");
}
