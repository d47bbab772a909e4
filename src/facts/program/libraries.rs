//! CUDA libraries that torch would take from `LD_LIBRARY_PATH` instead of from its own wheels.
//!
//! Most machines have a toolkit on that path without any problem, because a `DT_RPATH` in torch's libraries
//! is searched before `LD_LIBRARY_PATH`. A `DT_RUNPATH` is searched after it, and cuSPARSE has only a
//! `DT_RUNPATH`.

use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};

use elf::ElfStream;
use elf::abi::{DT_NEEDED, DT_RPATH, DT_RUNPATH};
use elf::endian::AnyEndian;

use super::file;
use super::search_path::SearchPath;
use crate::model::environment::Environment;

/// Each library, the start of its wheel's name, and the library that depends on it.
const LIBRARIES: &[(&str, &str, &str)] = &[
    ("libnvJitLink.so.", "nvidia_nvjitlink", "libcusparse.so."),
    ("libcudart.so.", "nvidia_cuda_runtime", "libtorch_cuda.so"),
    ("libcublas.so.", "nvidia_cublas", "libtorch_cuda.so"),
    ("libcublasLt.so.", "nvidia_cublas", "libtorch_cuda.so"),
    ("libcudnn.so.", "nvidia_cudnn_cu", "libtorch_cuda.so"),
    ("libnccl.so.", "nvidia_nccl", "libtorch_cuda.so"),
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ShadowedLibrary {
    /// `libnvJitLink.so.12`
    pub library: String,
    /// The entry of `LD_LIBRARY_PATH` that holds the other copy.
    pub directory: PathBuf,
    pub version: Option<(u32, u32)>,
    pub wheel_directory: PathBuf,
    pub wheel_version: Option<(u32, u32)>,
}

pub fn shadowed(torch: &Path, packages: &SearchPath, environment: &Environment) -> Vec<ShadowedLibrary> {
    let Some(search) = environment.get_os("LD_LIBRARY_PATH") else { return Vec::new() };
    let own = own_libraries(torch);
    let named = |start: &str| own.iter().find(|(_, name)| name.starts_with(start));
    let shadow = |&(start, wheel, user): &(&str, &str, &str)| {
        let (wheel_directory, library) = named(start)?;
        let directory = env::split_paths(search).find(|directory| directory.join(library).exists())?;
        let other = directory.join(library).canonicalize().ok()?;
        let version = version_from_path(&other);
        let wheel_version = packages.installed_version(|name| name.starts_with(wheel));
        let wheel_version = wheel_version.as_deref().and_then(major_minor);
        let is_harmless = wheel_directory.join(library).canonicalize().is_ok_and(|own| own == other)
            || version.zip(wheel_version).is_some_and(|(other, own)| other >= own)
            || named(user).and_then(|(at, user)| loads_from_environment(&at.join(user), library))
                == Some(false);
        let (library, wheel_directory) = (library.clone(), wheel_directory.clone());
        (!is_harmless).then_some(ShadowedLibrary {
            library,
            directory,
            version,
            wheel_directory,
            wheel_version,
        })
    };
    LIBRARIES.iter().filter_map(shadow).collect()
}

/// The directory and name of each file in torch's `lib` and in those of the `nvidia-*` wheels.
fn own_libraries(torch: &Path) -> Vec<(PathBuf, String)> {
    let nvidia = torch.with_file_name("nvidia");
    let wheels = file::names_in(&nvidia).into_iter().map(|wheel| nvidia.join(wheel).join("lib"));
    let files = |lib: PathBuf| file::names_in(&lib).into_iter().map(move |name| (lib.clone(), name));
    wheels.chain([torch.join("lib")]).flat_map(files).collect()
}

/// Whether `user` needs `library` and searches `LD_LIBRARY_PATH` first.
fn loads_from_environment(user: &Path, library: &str) -> Option<bool> {
    let mut elf = open_elf(user)?;
    let entries: Vec<_> = elf.dynamic().ok()??.iter().collect();
    let has = |tag| entries.iter().any(|entry| entry.d_tag == tag);
    if has(DT_RPATH) && !has(DT_RUNPATH) {
        return Some(false);
    }
    let section = *elf.section_header_by_name(".dynstr").ok()??;
    let strings = elf.section_data_as_strtab(&section).ok()?;
    let offsets = entries.iter().filter(|entry| entry.d_tag == DT_NEEDED).map(|entry| entry.d_val());
    Some(offsets.filter_map(|offset| strings.get(offset.try_into().ok()?).ok()).any(|name| name == library))
}

pub fn open_elf(path: &Path) -> Option<ElfStream<AnyEndian, File>> {
    ElfStream::open_stream(File::open(path).ok()?).ok()
}

/// The version in a file name such as `libnvJitLink.so.12.1.105`. Otherwise the version in a directory name
/// such as `cuda-12.1`, if the library has the same major version as that toolkit.
fn version_from_path(library: &Path) -> Option<(u32, u32)> {
    let (_, numbers) = library.file_name()?.to_str()?.split_once(".so.")?;
    major_minor(numbers).or_else(|| {
        let toolkit = library.iter().find_map(|part| major_minor(part.to_str()?.strip_prefix("cuda-")?))?;
        (numbers.parse() == Ok(toolkit.0)).then_some(toolkit)
    })
}

pub fn major_minor(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}
