//! The usual JSON `Request`, by the [`Scanner`].

use smallvec::SmallVec;

use super::field::{Draft, NUMERIC};
use crate::{
    base::{
        request::{Feed, MOST_DIMENSIONS, MOST_TENSORS, Request},
        tensor::Data,
    },
    codec::{
        self,
        scanner::{Scanner, once},
    },
};

pub fn request(scanner: &mut Scanner) -> Option<Request> {
    let mut request = Request::default();
    let mut tensors = None;
    let mut fetches = None;
    let mut log_id = None;
    scanner.object(|scanner, key| match key {
        "tensor" => once(&mut tensors, scanner.array(|scanner| feed(scanner).map(|feed| request.feeds.push(feed)))),
        "fetch_var_names" => once(
            &mut fetches,
            scanner.array(|scanner| codec::name(scanner.text()?).ok().map(|name| request.fetches.push(name))),
        ),
        "log_id" => once(&mut log_id, scanner.integer()?.try_into().ok()),
        _ => None,
    })?;
    request.context.log_id = log_id.unwrap_or(0);
    (request.feeds.len().max(request.fetches.len()) <= MOST_TENSORS).then_some(request)
}

fn feed(scanner: &mut Scanner) -> Option<Feed> {
    let (mut name, mut alias, mut elem_type, mut shape, mut lod, mut data) = Default::default();
    let numbers = |scanner: &mut Scanner| {
        let mut all = SmallVec::<[i64; 4]>::new();
        scanner.array(|scanner| i32::try_from(scanner.integer()?).ok().map(|size| all.push(size.into()))).map(|()| all)
    };
    scanner.object(|scanner, key| match key {
        "name" => once(&mut name, scanner.text()),
        "alias_name" => once(&mut alias, scanner.text()),
        "elem_type" => once(&mut elem_type, scanner.integer()),
        "shape" => once(&mut shape, numbers(scanner).filter(|shape| shape.len() <= MOST_DIMENSIONS)),
        "lod" => once(&mut lod, numbers(scanner)),
        _ => {
            let field = NUMERIC.iter().find(|field| field.name == key)?;
            let mut bytes = scanner.room();
            scanner.elements(field.scalar, 0, &mut bytes)?;
            once(&mut data, (!bytes.is_empty()).then(|| (*field, Data::Dense(bytes.into()))))
        }
    })?;
    let draft = Draft {
        name: codec::name(name.unwrap_or("")).ok()?,
        alias: codec::name(alias.unwrap_or("")).ok()?,
        elem_type: elem_type.unwrap_or(0),
        shape: shape.unwrap_or_default(),
        lod: lod.map(SmallVec::into_vec).unwrap_or_default(),
        data: [data?].into(),
    };
    draft.finish().ok()
}
