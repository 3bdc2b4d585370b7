//! Paddle's `Request` and `Response`, as binary protobuf and in brpc's JSON dialect.

pub(super) mod field;
pub mod json_reader;
mod json_scan;
pub(super) mod json_values;
pub mod json_writer;
pub mod protobuf_reader;
pub mod protobuf_writer;

pub use self::field::example_request;
