//! Messages generated from `proto/`.

pub mod configure {
    include!(concat!(env!("OUT_DIR"), "/baidu.paddle_serving.configure.rs"));

    /// The descriptors of this package, for the text-format parser.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/configure.bin"));
}

pub mod brpc {
    include!(concat!(env!("OUT_DIR"), "/brpc.rs"));
}

pub mod paddle_program {
    include!(concat!(env!("OUT_DIR"), "/paddle_program.rs"));
}
