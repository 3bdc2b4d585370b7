//! Presents one node to its rule.
//!
//! A rule infers shapes, and must take each input through one of [`Step`]'s methods. [`Step::finish`] then checks the
//! outputs against what was taken, so a rule that forgets an input or loses the row axis proves nothing.

use std::{
    cell::{Cell, RefCell},
    ops::RangeBounds,
    rc::Rc,
};

use super::{
    Finding,
    onnx::{Attribute, Node},
    size::{Sign, Size, Symbols},
    value::{Content, Dims, Element, Grid, MOST_AXES, Value, positions, small_shape},
};

/// The reason that the rows cannot be followed through a node. Each text completes a sentence about the node.
#[derive(Clone, Debug)]
pub enum Stop {
    Mixed(&'static str),
    Unknown(&'static str),
    /// The cause lies at an earlier node.
    Inherited(Rc<Finding>),
}

pub const ACROSS_ROWS: Stop = Stop::Mixed("works across the rows");
pub const PAIRS_ROWS: Stop = Stop::Mixed("pairs each row with every other");
pub const COUNTS_ROWS: Stop = Stop::Mixed("uses the number of rows as a value");
pub const PLACES_ROWS: Stop = Stop::Mixed("uses a row's place in the batch as a value");
pub const ONE_FOR_ALL: Stop = Stop::Mixed("takes a setting for the whole batch from the rows' values");
pub const NO_RULE: Stop = Stop::Unknown("has no rule");
pub const UNUSUAL: Stop = Stop::Unknown("has no rule for this use of it");
pub const LOST_SHAPE: Stop = Stop::Unknown("has shapes that the analysis cannot follow");

pub type Outcome<T = Vec<Value>> = Result<T, Stop>;

/// The size of the axis that has the rows, and its [`Value::outer`] factor.
pub type Layout = (Size, Size);

pub struct Step<'a> {
    pub node: &'a Node,
    /// The version of the operator set that the node belongs to.
    pub version: i64,
    pub symbols: &'a Symbols,
    /// The model's fixed batch size, if it has one.
    pub fixed_rows: Option<i64>,
    attributes: Vec<(&'a str, &'a Attribute)>,
    inputs: Vec<Option<Rc<Value>>>,
    is_taken: Vec<Cell<bool>>,
    /// The layout of the rows that the rule has taken, which its outputs must have too.
    layout: RefCell<Option<Layout>>,
    /// Whether the batch axes of the operands taken so far have rows.
    is_batched: Cell<Option<bool>>,
    /// The reason that the outputs' values depend on the batch, if an operand's values do.
    taint: RefCell<Option<Stop>>,
}

impl<'a> Step<'a> {
    pub fn new(
        (node, version): (&'a Node, i64),
        attributes: Vec<(&'a str, &'a Attribute)>,
        inputs: Vec<Option<Rc<Value>>>,
        symbols: &'a Symbols,
        fixed_rows: Option<i64>,
    ) -> Self {
        let is_taken = inputs.iter().map(|input| input.is_none().into()).collect();
        Self {
            node,
            version,
            symbols,
            fixed_rows,
            attributes,
            inputs,
            is_taken,
            layout: RefCell::default(),
            is_batched: Cell::default(),
            taint: RefCell::default(),
        }
    }

    pub fn attribute(&self, name: &str) -> Option<&'a Attribute> {
        self.attributes.iter().rfind(|entry| entry.0 == name).map(|entry| entry.1)
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.attribute(name).map_or(default, |attribute| attribute.int)
    }

    pub fn is_set(&self, name: &str) -> bool {
        self.int(name, 0) != 0
    }

    pub fn ints(&self, name: &str) -> Option<&'a [i64]> {
        self.attribute(name).map(|attribute| &attribute.ints[..])
    }

    /// Returns a string attribute, which is empty if the attribute is missing.
    pub fn text(&self, name: &str) -> &'a [u8] {
        self.attribute(name).map_or(&[], |attribute| &attribute.text)
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    pub fn has(&self, input: usize) -> bool {
        self.inputs.get(input).is_some_and(Option::is_some)
    }

    pub fn makes(&self, output: usize) -> bool {
        self.node.outputs.get(output).is_some_and(|name| !name.is_empty())
    }

    pub fn has_only_shared_inputs(&self) -> bool {
        self.inputs.iter().flatten().all(|input| input.is_shared())
    }

    /// Takes an input with no check. The rule is then responsible for its rows and its values.
    pub fn peek(&self, input: usize) -> Outcome<&Value> {
        let value = self.inputs.get(input).and_then(Option::as_deref).ok_or(UNUSUAL)?;
        self.is_taken[input].set(true);
        Ok(value)
    }

    /// Takes an operand whose rows, if it has any, go on into the outputs.
    pub fn data(&self, input: usize) -> Outcome<Dims> {
        let value = self.peek(input)?;
        if let Some(size) = value.row_size() {
            let own = (size.clone(), value.outer.clone());
            if self.layout.replace(Some(own.clone())).is_some_and(|other| other != own) {
                return Err(Stop::Unknown("joins tensors that hold their rows in different ways"));
            }
        }
        if let Err(taint) = independent(value) {
            self.taint.borrow_mut().get_or_insert(taint);
        }
        value.dims.clone().ok_or(LOST_SHAPE)
    }

    /// Takes an operand of an operator that treats each entry of `axis` separately, and mixes along all other axes.
    pub fn batched(&self, input: usize, axis: usize) -> Outcome<Dims> {
        let dims = self.data(input)?;
        let has_rows = dims.get(axis).ok_or(ACROSS_ROWS)?.has_rows;
        without_rows(dims.iter().enumerate().filter(|(place, _)| *place != axis).map(|(_, size)| size))?;
        match self.is_batched.replace(Some(has_rows)) {
            Some(others) if others != has_rows => Err(self.misaligned()),
            _ => Ok(dims),
        }
    }

    /// Takes an operand as [`batched`](Self::batched) does, if it is given.
    pub fn batched_if_given(&self, input: usize, axis: usize) -> Outcome<()> {
        if self.has(input) { self.batched(input, axis).map(drop) } else { Ok(()) }
    }

    /// Takes an input that must be the same for all rows, such as a weight.
    pub fn shared(&self, input: usize) -> Outcome<&Value> {
        let value = self.peek(input)?;
        independent(value)?;
        if value.row_axis().is_some() { Err(ONE_FOR_ALL) } else { Ok(value) }
    }

    pub fn shared_dims(&self, input: usize) -> Outcome<Dims> {
        self.shared(input)?.dims.clone().ok_or(LOST_SHAPE)
    }

    /// Takes each of these inputs that is given, as [`shared`](Self::shared) does.
    pub fn all_shared(&self, inputs: impl RangeBounds<usize>) -> Outcome<()> {
        let mut given = (0..self.inputs.len()).filter(|input| inputs.contains(input) && self.has(*input));
        given.try_for_each(|input| self.shared(input).map(drop))
    }

    /// Takes each of these inputs that is given. It must be shared and have one element, like a whole tensor's scale.
    pub fn all_single(&self, inputs: &[usize]) -> Outcome<()> {
        let is_single = |&input: &usize| if self.shared(input)?.count() == Some(1) { Ok(()) } else { Err(UNUSUAL) };
        inputs.iter().filter(|&&input| self.has(input)).try_for_each(is_single)
    }

    /// Returns the elements of a small input, with a fresh symbol for each that is not known.
    pub fn grid(&self, input: usize) -> Option<Grid> {
        let value = self.inputs.get(input)?.as_ref()?;
        let shape = small_shape(value.dims.as_ref()?)?;
        let elements = match &value.content {
            Content::Listed { elements, .. } => elements.clone(),
            _ if value.is_shared() => positions(&shape).map(|_| Some(self.symbols.fresh(Sign::Any))).collect(),
            _ => return None,
        };
        Some(Grid { shape, elements })
    }

    /// Takes an input that holds sizes, which may be multiples of the number of rows.
    pub fn sizes(&self, input: usize) -> Outcome<Vec<Size>> {
        let Some(grid) = self.grid(input) else { return self.shared(input).and(Err(LOST_SHAPE)) };
        self.peek(input)?;
        grid.elements.into_iter().collect::<Option<_>>().ok_or(COUNTS_ROWS)
    }

    /// Takes an input that holds constants, such as axes.
    pub fn constants(&self, input: usize) -> Outcome<Vec<i64>> {
        self.shared(input)?;
        self.sizes(input)?.iter().map(Size::constant).collect::<Option<_>>().ok_or(LOST_SHAPE)
    }

    /// Takes a list that older operator sets have as an attribute, and newer ones as an input.
    pub fn list(&self, name: &str, input: usize) -> Outcome<Option<Vec<i64>>> {
        if self.has(input) { self.constants(input).map(Some) } else { Ok(self.ints(name).map(<[i64]>::to_vec)) }
    }

    /// Returns a dimension that does not depend on the rows, and of which nothing else is known.
    pub fn some_size(&self) -> Size {
        self.symbols.fresh(Sign::NotNegative)
    }

    /// Returns the dimensions that two operands broadcast to.
    pub fn broadcast(&self, a: &[Size], b: &[Size]) -> Outcome<Dims> {
        let one = Size::from(1);
        let rank = a.len().max(b.len());
        let join = |axis: usize| {
            let [a, b] = [a, b].map(|dims| (axis + dims.len()).checked_sub(rank).map_or(&one, |own| &dims[own]));
            let (rows, other) = if a.has_rows { (a, b) } else { (b, a) };
            match () {
                _ if !rows.has_rows => Ok(self.symbols.broadcast(a, b)),
                _ if rows == other || other.is(1) => Ok(rows.clone()),
                _ if other.constant().is_some() => Err(self.misaligned()),
                _ => Err(LOST_SHAPE),
            }
        };
        (0..rank).map(join).collect()
    }

    /// Returns the reason to stop when one operand has an unrelated axis where another has the rows.
    pub fn misaligned(&self) -> Stop {
        match self.fixed_rows {
            // Exporters fold what is the same for every row into a constant of the batch's size.
            Some(_) => Stop::Unknown("has a constant with an entry for each place in the batch"),
            None => Stop::Mixed("lines the rows up with an axis of another kind"),
        }
    }

    /// Returns the size as a constant, using the model's fixed batch size if it has one.
    pub fn resolved(&self, size: &Size) -> Option<i64> {
        size.resolved(self.fixed_rows)
    }

    /// Declares that the outputs hold the rows in another layout than the operands do.
    pub fn lay_out(&self, size: Size, outer: Size) {
        self.layout.replace(Some((size, outer)));
    }

    /// Returns an output with this `content` and clears the taint, so `content` must show all dependence on the batch.
    pub fn exact(&self, dims: Dims, content: Content) -> Value {
        self.taint.take();
        Value::from(dims).with(content)
    }

    /// Returns an output that lists the `element` at each position, if it is small and all of them are known.
    pub fn computed(&self, dims: Dims, is_integer: bool, element: impl Fn(&[usize]) -> Option<Element>) -> Value {
        match small_shape(&dims).and_then(|shape| positions(&shape).map(|position| element(&position)).collect()) {
            Some(elements) => self.exact(dims, Content::Listed { elements, is_integer }),
            None => dims.into(),
        }
    }

    /// Returns an output that moves the first input's elements within their rows. `pick` finds each position's element.
    pub fn moved(&self, dims: Dims, pick: impl Fn(&Grid, &[usize]) -> Option<Element>) -> Outcome<Value> {
        let source = self.peek(0)?;
        Ok(match (&source.content, self.grid(0)) {
            (Content::Listed { is_integer, .. }, Some(grid)) if small_shape(&dims).is_some() => {
                self.computed(dims, *is_integer, |position| pick(&grid, position))
            }
            _ => match source.as_indices() {
                Some((stride, below)) => self.exact(dims, Content::Indices { stride, below }),
                None => dims.into(),
            },
        })
    }

    /// Checks what a rule gave, and gives each output the layout and the taint of the operands.
    pub fn finish(&self, mut outputs: Vec<Value>) -> Outcome {
        if !self.is_taken.iter().all(Cell::get) {
            return Err(UNUSUAL);
        }
        let taint = self.taint.take().map(|taint| self.finding(taint));
        for output in &mut outputs {
            let dims = output.dims.as_deref().unwrap_or_default();
            if dims.iter().filter(|size| size.has_rows).count() > 1 {
                return Err(PAIRS_ROWS);
            }
            if dims.len() > MOST_AXES || output.row_size().is_some_and(|size| size.sign() == Sign::Any) {
                return Err(LOST_SHAPE);
            }
            if let Some((size, outer)) = &*self.layout.borrow() {
                if output.row_size() != Some(size) {
                    return Err(ACROSS_ROWS);
                }
                output.outer = outer.clone();
            }
            if let Some(taint) = &taint {
                output.content = Content::Mixed(taint.clone());
            }
        }
        Ok(outputs)
    }

    pub fn finding(&self, stop: Stop) -> Rc<Finding> {
        stop.at(|| describe(self.node))
    }
}

impl Stop {
    /// Turns the reason into a finding whose sentence starts with `subject`. An inherited finding stays as it is.
    pub fn at(self, subject: impl FnOnce() -> String) -> Rc<Finding> {
        match self {
            Self::Mixed(what) => Rc::new(Finding::Mixed(format!("{} {what}", subject()))),
            Self::Unknown(what) => Rc::new(Finding::Unknown(format!("{} {what}", subject()))),
            Self::Inherited(finding) => finding,
        }
    }
}

pub fn describe(node: &Node) -> String {
    let operator = node.operator.escape_debug();
    match node.outputs.iter().find(|name| !name.is_empty()) {
        Some(output) if node.name.is_empty() => format!("the {operator} node that makes {output:?}"),
        _ => format!("the {operator} node {:?}", node.name),
    }
}

/// Fails if the tensor's values depend on the batch.
pub fn independent(value: &Value) -> Outcome<()> {
    match &value.content {
        Content::Absent => Err(UNUSUAL),
        _ if !value.depends_on_batch() => Ok(()),
        Content::Mixed(finding) => Err(Stop::Inherited(finding.clone())),
        Content::Listed { .. } => Err(COUNTS_ROWS),
        _ => Err(PLACES_ROWS),
    }
}

/// Fails if any of `dims`, which an operator works along, has the rows.
pub fn without_rows<'a>(dims: impl IntoIterator<Item = &'a Size>) -> Outcome<()> {
    if dims.into_iter().any(|size| size.has_rows) { Err(ACROSS_ROWS) } else { Ok(()) }
}

/// Returns the index of an axis that may count from the end.
pub fn axis_of(axis: i64, rank: usize) -> Outcome<usize> {
    let place = if axis < 0 { axis + rank as i64 } else { axis };
    usize::try_from(place).ok().filter(|&place| place < rank).ok_or(UNUSUAL)
}

pub fn axes_of(axes: &[i64], rank: usize) -> Outcome<Vec<usize>> {
    axes.iter().map(|&axis| axis_of(axis, rank)).collect()
}

/// Returns the index of an axis that an operator works along. It fails if that axis has the rows.
pub fn inner_axis(axis: i64, dims: &[Size]) -> Outcome<usize> {
    let place = axis_of(axis, dims.len())?;
    without_rows([&dims[place]]).map(|()| place)
}

/// Returns the dimensions of an operand that must have this rank.
pub fn ranked<const RANK: usize>(dims: Dims) -> Outcome<[Size; RANK]> {
    dims.try_into().map_err(|_| UNUSUAL)
}

pub fn one(value: impl Into<Value>) -> Outcome {
    Ok(vec![value.into()])
}
