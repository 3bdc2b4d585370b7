//! Writes and verifies the checksums of a cache entry's files, so that damage is found before the entry is used.
//!
//! A CRC is enough for a failing disk or a stray write, and takes a fraction of the time of a hash at each start.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

const LIST: &str = "checksums.txt";
/// The last line of a list. It shows that the list was not cut short.
const END: &str = "end\n";

pub fn has_list(entry: &Path) -> bool {
    entry.join(LIST).exists()
}

/// Lists every file under `entry`. The list appears whole or not at all.
pub fn write_list(entry: &Path) -> io::Result<()> {
    let mut scratch = tempfile::Builder::new().prefix(".").tempfile_in(entry)?;
    let mut files = Vec::new();
    find_files(entry, Path::new(""), &mut files)?;
    let lines = files.iter().map(|name| line(entry, &name.to_string_lossy()));
    scratch.write_all((lines.collect::<io::Result<String>>()? + END).as_bytes())?;
    // Whoever can read the entry must be able to check it.
    scratch.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
    scratch.persist(entry.join(LIST)).map(drop).map_err(|failure| failure.error)
}

/// Returns what is wrong with `entry`, if anything.
pub fn damage(entry: &Path) -> Option<String> {
    let list = fs::read_to_string(entry.join(LIST)).unwrap_or_default();
    let Some(lines) = list.strip_suffix(END) else { return Some("it has no list of checksums".into()) };
    lines.split_inclusive('\n').find_map(|listed| {
        let name = listed.trim_end_matches('\n').splitn(3, ' ').last().unwrap_or_default();
        match line(entry, name) {
            Ok(found) if found == listed => None,
            Ok(_) => Some(format!("its {name} is not what was written")),
            Err(cause) => Some(format!("its {name} cannot be read: {cause}")),
        }
    })
}

/// Returns a file's line in the list: its CRC-32, its length and its name.
fn line(entry: &Path, name: &str) -> io::Result<String> {
    let mut file = File::open(entry.join(name))?;
    let mut crc = flate2::Crc::new();
    let mut block = vec![0; 256 << 10];
    while let length @ 1.. = file.read(&mut block)? {
        crc.update(&block[..length]);
    }
    Ok(format!("{:08x} {} {name}\n", crc.sum(), file.metadata()?.len()))
}

/// Collects the files to list. It skips the list, its hidden drafts, and bytecode, which Python rewrites at will.
fn find_files(entry: &Path, below: &Path, found: &mut Vec<PathBuf>) -> io::Result<()> {
    for each in fs::read_dir(entry.join(below))? {
        let each = each?;
        let name = each.file_name();
        let is_ours = below.as_os_str().is_empty() && (name == LIST || name.as_encoded_bytes().starts_with(b"."));
        match each.file_type()?.is_dir() {
            _ if is_ours || name == "__pycache__" => {}
            true => find_files(entry, &below.join(name), found)?,
            false => found.push(below.join(name)),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_missing_or_unlisted_entry_is_damaged() {
        let entry = tempfile::tempdir().unwrap();
        let entry = entry.path();
        let file = entry.join("inner/a file");
        fs::create_dir(entry.join("inner")).unwrap();
        fs::write(&file, "1234").unwrap();
        assert_eq!(damage(entry).unwrap(), "it has no list of checksums");
        write_list(entry).unwrap();
        assert_eq!(damage(entry), None);
        fs::write(&file, "1235").unwrap();
        assert_eq!(damage(entry).unwrap(), "its inner/a file is not what was written");
        fs::remove_file(&file).unwrap();
        assert!(damage(entry).unwrap().contains("cannot be read"));
        fs::write(entry.join(LIST), "").unwrap();
        assert!(damage(entry).is_some());
    }
}
