//! The pinned wheels. Only their shared libraries are used, so one wheel a processor serves every Python.

pub struct Package {
    /// Its name for `serving fetch`, and of the flag that points at it.
    pub name: &'static str,
    pub version: &'static str,
    /// How the name of its main library starts.
    pub library: &'static str,
    pub wheels: &'static [Wheel],
}

pub struct Wheel {
    pub arch: &'static str,
    pub requirement: &'static str,
    /// The platform tag, without the processor.
    pub platform: &'static str,
    pub sha256: &'static str,
}

pub const ALL: [&Package; 3] = [&ONNXRUNTIME, &PADDLE2ONNX, &PADDLE3];

pub const ONNXRUNTIME: Package = Package {
    name: "onnxruntime",
    version: "1.32.0",
    library: "libonnxruntime.so",
    wheels: &[
        Wheel {
            arch: "x86_64",
            requirement: "onnxruntime==1.32.0",
            platform: "manylinux_2_28",
            sha256: "5a34fc4dfeb5a7b4a74c95dcba1e773d722abda720b474edf1b0c419dc6d163d",
        },
        Wheel {
            arch: "aarch64",
            requirement: "onnxruntime==1.32.0",
            platform: "manylinux_2_28",
            sha256: "2303372a85299b6757b0e11e1cbf13e410ddf7e10c37f4b37e99d1c90e7daf7c",
        },
    ],
};

/// Converts `__model__` and `.pdmodel` programs.
pub const PADDLE2ONNX: Package = Package {
    name: "paddle2onnx",
    version: "1.3.1",
    library: "paddle2onnx_cpp2py_export.",
    wheels: &[
        Wheel {
            arch: "x86_64",
            requirement: "paddle2onnx==1.3.1",
            platform: "manylinux2014",
            sha256: "438abb3117a045386fbeee4f3bfdcb4dcf4ff50975490be899def17d9a697e87",
        },
        Wheel {
            arch: "aarch64",
            requirement: "paddle2onnx==1.3.1",
            platform: "manylinux2014",
            sha256: "3d222c3862ec010687c0e1179a547233f3caa36bde93dec189453aa184a319d6",
        },
    ],
};

/// Converts Paddle 3's `.json` programs, which it reads through Paddle's own libraries.
pub const PADDLE3: Package = Package {
    name: "paddle3",
    version: "2.1.0",
    library: "paddle2onnx_cpp2py_export.",
    wheels: &[
        Wheel {
            arch: "x86_64",
            requirement: "paddle2onnx==2.1.0",
            platform: "manylinux_2_28",
            sha256: "b21af246598deb3b0ee4b2b5c3c671816e0f29b3594c5b311cbe6e356dffca8c",
        },
        Wheel {
            arch: "x86_64",
            requirement: "paddlepaddle==3.3.1",
            platform: "manylinux1",
            sha256: "bb22396233d807f6957d9c4a6a1edc76693fb589c4ee3d17caf7e39113ca4047",
        },
    ],
};

/// Whether a wheel's member of this name is unpacked: shared libraries and licences, less large unused ones.
pub fn is_kept(file_name: &str) -> bool {
    let unused = ["onnxruntime_pybind11_state", "libmklml_intel", "libopenvino_intel_cpu_plugin"];
    let library = file_name.ends_with(".so") || file_name.contains(".so.");
    (library || ["LICENSE", "ThirdPartyNotices.txt"].contains(&file_name))
        && !unused.iter().any(|start| file_name.starts_with(start))
}
