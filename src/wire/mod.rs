//! Framing and messages to and from [`Request`](crate::request::Request). No sockets here.

pub mod brpc;
pub mod budget;
pub mod chunks;
pub mod compression;
pub mod grpc;
pub mod paddle;
pub mod status;
