//! The text of a module of kernels.

/// A file of CUDA C++ that is compiled into the library as text.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SourceFile {
    /// Others include it by the last part of this path.
    pub(crate) name: &'static str,
    pub(crate) text: &'static str,
}

/// The [`SourceFile`] at a path that starts from the calling file's folder.
macro_rules! source_file {
    ($name:literal) => {
        $crate::device::cuda::SourceFile { name: $name, text: include_str!($name) }
    };
}
pub(crate) use source_file;

/// All that NVRTC is given. It finds no other header, not even CUDA's.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    pub(crate) file: SourceFile,
    pub(crate) headers: &'static [SourceFile],
    /// The macros that choose one variant of the kernels.
    pub(crate) defines: Vec<(&'static str, i64)>,
}

impl SourceFile {
    pub(super) fn base_name(&self) -> &'static str {
        self.name.rsplit('/').next().unwrap_or(self.name)
    }
}
