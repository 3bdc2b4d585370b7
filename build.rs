//! Generates the protobuf messages with `protox`, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    let mut schema = protox::compile(["configure.proto"], ["proto"])?;
    schema.file.iter_mut().for_each(|file| file.source_code_info = None);
    fs::write(out.join("configure.bin"), schema.encode_to_vec())?;

    let all = protox::compile(["configure.proto", "brpc_meta.proto", "paddle_program.proto"], ["proto"])?;
    prost_build::Config::new()
        .bytes([".brpc"])
        .btree_map(["."])
        .message_attribute(".baidu.paddle_serving.configure", "#[derive(serde::Serialize)]")
        .compile_fds(all)?;
    Ok(())
}
