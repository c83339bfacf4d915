//! The destinations of an export or a report: a file, whose name selects the format, or standard output.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use anyhow::{Context, bail};
use flate2::{Compression, write::GzEncoder};

/// Extensions that promise no particular format.
const GENERIC_EXTENSIONS: [&str; 5] = ["dat", "log", "out", "tmp", "txt"];

fn has_gzip_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"))
}

/// Returns the entry of `formats` for the extension of `path`, which may be followed by `.gz`. Returns `None`
/// if the name promises no format, and fails if it promises one that is not in `formats`.
pub fn infer_format<F: Copy>(path: &Path, formats: &[(&str, F)]) -> anyhow::Result<Option<F>> {
    let uncompressed_path = if has_gzip_extension(path) { path.with_extension("") } else { path.to_owned() };
    let extension = uncompressed_path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    if let Some((_, format)) = formats.iter().find(|(name, _)| *name == extension) {
        return Ok(Some(*format));
    }
    // A suffix without letters, such as a date, is not a file type.
    if GENERIC_EXTENSIONS.contains(&extension.as_str()) || !extension.contains(char::is_alphabetic) {
        return Ok(None);
    }
    let supported: Vec<_> = formats.iter().map(|(name, _)| format!(".{name}")).collect();
    bail!(
        "cannot write {}: the format .{extension} is not supported; end the name in {}, optionally followed by .gz",
        path.display(),
        supported.join(", ")
    )
}

/// Writes to a temporary file and renames it to `path`, so a failed export leaves an existing file unchanged.
/// Compresses the content if `path` ends in `.gz`.
pub fn write_file_atomically(
    path: &Path,
    write_export: impl FnOnce(&mut (dyn Write + Send)) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut temporary_path = path.as_os_str().to_owned();
    temporary_path.push(".unfinished");
    let mut file =
        File::create(&temporary_path).with_context(|| format!("cannot write {}", path.display()))?;
    let result = if has_gzip_extension(path) {
        let mut encoder = GzEncoder::new(file, Compression::default());
        write_export(&mut encoder).and_then(|()| Ok(encoder.try_finish()?))
    } else {
        write_export(&mut file)
    };
    result.inspect_err(|_| drop(fs::remove_file(&temporary_path)))?;
    Ok(fs::rename(&temporary_path, path)?)
}

/// Succeeds if the export stops because the consumer, such as `head`, has closed `pipe`.
pub fn write_to_pipe(
    pipe: impl Write + Send,
    write_export: impl FnOnce(&mut (dyn Write + Send)) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut writer = BrokenPipeDetector { inner: pipe, is_broken: false };
    let result = write_export(&mut writer);
    if writer.is_broken { Ok(()) } else { result }
}

/// Records a broken pipe where it occurs, since each encoder wraps I/O errors in its own error type.
struct BrokenPipeDetector<W> {
    inner: W,
    is_broken: bool,
}

impl<W: Write> Write for BrokenPipeDetector<W> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.inner
            .write(buffer)
            .inspect_err(|error| self.is_broken |= error.kind() == io::ErrorKind::BrokenPipe)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush().inspect_err(|error| self.is_broken |= error.kind() == io::ErrorKind::BrokenPipe)
    }
}

#[cfg(test)]
mod tests {
    use anyhow::{anyhow, bail};

    use super::*;

    #[test]
    fn file_name_selects_its_format_or_is_refused() {
        let infer = |name| infer_format(Path::new(name), &[("csv", 1), ("tsv", 2)]).ok();
        assert_eq!(
            ["a.csv", "a.b.TSV", "a.tsv.GZ"].map(infer),
            [Some(Some(1)), Some(Some(2)), Some(Some(2))]
        );
        assert_eq!(["a", "a.gz", "a.txt", "a.2026-03-01"].map(infer), [Some(None); 4]);
        assert_eq!(["a.pdf", "a.xlsx", "a.csv.zst", "a.tar.gz", "a.7z"].map(infer), [None; 5]);
    }

    #[test]
    fn file_named_gz_is_compressed() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("export.csv.gz");
        write_file_atomically(&path, |output| Ok(output.write_all(b"row")?)).unwrap();
        let decoder = flate2::read::GzDecoder::new(File::open(path).unwrap());
        assert_eq!(io::read_to_string(decoder).unwrap(), "row");
    }

    #[test]
    fn closed_pipe_is_not_an_error() {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        write_to_pipe(writer, |output| output.write_all(b"row").map_err(|_| anyhow!("encoder error")))
            .unwrap();
    }

    #[test]
    fn broken_api_connection_is_an_error() {
        let result = write_to_pipe(io::sink(), |_| Err(io::Error::from(io::ErrorKind::BrokenPipe).into()));
        assert!(result.is_err());
    }

    #[test]
    fn failed_export_leaves_existing_file_unchanged() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("export.csv");
        fs::write(&path, "previous").unwrap();
        let result = write_file_atomically(&path, |output| {
            output.write_all(b"partial")?;
            bail!("the response is truncated")
        });
        assert!(result.is_err());
        assert_eq!(fs::read_to_string(&path).unwrap(), "previous");
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }
}
