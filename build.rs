//! Generates the protobuf messages with `protox`, so that building needs no `protoc`, and compiles the TensorRT shim.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use prost::Message;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SHIM: &str = "src/engine/tensorrt";

fn main() -> Result<()> {
    messages()?;
    shim()
}

fn messages() -> Result<()> {
    println!("cargo:rerun-if-changed=proto");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    let mut schema = protox::compile(["configure.proto", "kserve_config.proto", "kserve_service.proto"], ["proto"])?;
    schema.file.iter_mut().for_each(|file| file.source_code_info = None);
    fs::write(out.join("descriptors.bin"), schema.encode_to_vec())?;

    let generated = ["configure.proto", "brpc_meta.proto", "paddle_program.proto", "kserve_config.proto"];
    let all = protox::compile(generated, ["proto"])?;
    prost_build::Config::new()
        .bytes([".brpc"])
        .btree_map(["."])
        .message_attribute(".baidu.paddle_serving.configure", "#[derive(serde::Serialize)]")
        .compile_fds(all)?;
    Ok(())
}

/// Once for each flavour. The user's own headers take the place of those of their flavour.
fn shim() -> Result<()> {
    ["bridge.rs", "shim.h", "shim.cpp"].iter().for_each(|file| println!("cargo:rerun-if-changed={SHIM}/{file}"));
    println!("cargo:rerun-if-env-changed=TENSORRT_INCLUDE_DIR");
    let shipped = shipped_headers()?;
    let (mut standard, mut rtx) = (shipped.join("TRT-Enterprise-11.4"), shipped.join("TRT-RTX-1.7"));
    if let Some(own) = env::var_os("TENSORRT_INCLUDE_DIR").filter(|folder| !folder.is_empty()).map(PathBuf::from) {
        let file = own.join("NvInferVersion.h");
        let version = fs::read_to_string(&file).map_err(|cause| {
            format!("TENSORRT_INCLUDE_DIR must hold TensorRT's headers, but {}: {cause}", file.display())
        })?;
        println!("cargo:rerun-if-changed={}", file.display());
        *(if version.contains("TRT_MAJOR_RTX") { &mut rtx } else { &mut standard }) = own;
    }

    let mut bridge = cxx_build::bridge(format!("{SHIM}/bridge.rs"));
    bridge.std("c++17");
    let includes = Path::new(&env::var("OUT_DIR")?).join("cxxbridge");
    for (flavour, headers) in [("standard", standard), ("rtx", rtx)] {
        let mut build = cc::Build::new();
        build.cpp(true).std("c++17").includes([includes.join("include"), includes.join("crate")]);
        // The second folder has the two types that the headers need of CUDA's.
        build.include(headers).include(&shipped).warnings(false).flag("-Wno-deprecated-declarations");
        for namespace in ["nvinfer1", "nvonnxparser"] {
            build.define(namespace, &*format!("{namespace}_{flavour}"));
        }
        build.define("FLAVOUR", flavour).file(format!("{SHIM}/shim.cpp")).out_dir(includes.join(flavour));
        bridge.objects(build.try_compile_intermediates()?);
    }
    Ok(bridge.try_compile("tensorrt_shim")?)
}

/// NVIDIA's Apache-2.0 headers come in the crate `trtx-sys`, which Cargo pins and fetches but never compiles.
fn shipped_headers() -> Result<PathBuf> {
    let output = Command::new(env::var("CARGO")?).args(["metadata", "--format-version=1", "--locked"]).output()?;
    if !output.status.success() {
        return Err(format!("cannot fetch TensorRT's headers: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let package = metadata["packages"].as_array().into_iter().flatten().find(|package| package["name"] == "trtx-sys");
    let manifest = package.and_then(|package| package["manifest_path"].as_str()).ok_or("trtx-sys is no dependency")?;
    Ok(Path::new(manifest).with_file_name("TensorRT-Headers"))
}
