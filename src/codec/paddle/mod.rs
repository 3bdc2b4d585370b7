//! Paddle's `Request` and `Response`, as binary protobuf and in brpc's JSON dialect.

pub(super) mod field;
pub(super) mod json_fields;
pub mod json_reader;
pub mod json_writer;
pub mod protobuf_reader;
pub mod protobuf_writer;

pub use self::field::example_request;
