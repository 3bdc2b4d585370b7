use std::{env, fs};

const HEADER: &str = "include/oarlock.h";

#[test]
fn the_committed_header_is_what_cbindgen_makes() {
    let config = cbindgen::Config::from_file("packaging/cbindgen.toml").unwrap();
    let builder =
        cbindgen::Builder::new().with_config(config).with_src("src/embed/ffi/mod.rs").with_src("src/embed/abi/mod.rs");
    let mut made = Vec::new();
    builder.generate().unwrap().write(&mut made);
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(HEADER, &made).unwrap();
    }
    let is_fresh = fs::read(HEADER).unwrap() == made;
    assert!(is_fresh, "{HEADER} is stale; run: UPDATE_HEADER=1 cargo test --test rust header");
}
