//! Tests the walk through a graph, and the findings for its outputs. Each rule's cases are beside the rule.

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
fn a_function_of_another_operator_set_than_the_model_proves_nothing() {
    let mut case = Case::parse("opset 11 fn my.F (a: b = Softmax<axis=0>(a) -> b) x[N,4]; my.F(Transpose(x))");
    case.model.functions[0].opsets[0].version = 13;
    assert_eq!(case.outcome(), "unknown");
}

#[test]
fn a_declared_shape_must_hold_for_every_batch() {
    let by_width = "Reshape(h, Concat<axis=0>({-1}, Shape<start=-1>(h)))";
    check(
        &[],
        &format!(
            "x[N,4]; declare h[?,4] h = Relu(x); Neg(h) => [N,4]
            x[N,4]; declare h[1,4] h = Relu(x); Neg(h) => unknown
            x[N,4]; declare h[?,5] h = Relu(x); Neg(h) => unknown
            x[N,4]; declare h[?] h = Relu(x); Neg(h) => unknown
            x[N,4]; declare y[1,4] y = Relu(x) => [N,4]
            fixed 3 x[N,4]; declare h[3,4] h = Relu(x); Neg(h) => [N,4]
            x[N,?]; declare h[?,8] h = Relu(x); Neg(h) => [N,?]
            x[N,?]; h = Relu(x); {by_width} => [N,?]
            x[N,?]; declare h[?,8] h = Relu(x); {by_width} => unknown
            x[N,?]; declare g[?,8] g = Relu(x); h = Pad(g, {{0,1,0,1}}); {by_width} => unknown"
        ),
    );
}

#[test]
fn a_loop_that_settles_one_tensor_a_round_is_given_up() {
    let name = |number: usize| format!("v{}", "a".repeat(number));
    let names: Vec<String> = (0..600).map(name).collect();
    let body = format!("(i go {}: more = Concat<axis=1>(v, x) -> go more {})", names.join(" "), names[..599].join(" "));
    let case = Case::parse(&format!("x[N,4]; y = Loop<body={body}>(3, _, {})", "x ".repeat(600)));
    assert!(
        matches!(&case.follow(Model::follow_rows)[0], Err(Finding::Unknown(reason)) if reason.contains("repeated"))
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
