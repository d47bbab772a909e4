//! All use of cudarc, and so of the CUDA driver. It runs only in a probe process.
//!
//! cudarc panics if a symbol is missing, which the probe reports as a crash. Its `CUresult` is a closed enum,
//! so a result is converted to a number at once. Two calls can involve a code from a driver that is newer
//! than cudarc (`cuInit` and `cuGetErrorString`), so they are declared with plain integers.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{mem, ptr};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{DriverError, result};
use libloading::Library;
use uuid::Uuid;

use super::inventory::Device;

/// The library name that the CUDA runtime, and therefore each worker, loads.
const DRIVER: &str = "libcuda.so.1";
/// The name that cudarc tries first. A toolkit's stub library has this name too.
pub const FIRST_TRIED_NAME: &str = "libcuda.so";

type Init = unsafe extern "C" fn(u32) -> u32;

/// A `CUresult` other than success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error(pub u32);

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self(error.0 as u32)
    }
}

fn check(result: sys::CUresult) -> Result<(), Error> {
    Ok(result.result()?)
}

pub enum LoadFailure {
    /// Holds the loader's error, unless the file does not exist.
    Unloadable(Option<String>),
    /// cudarc loaded a different library from the one that the workers will load. This is the path of the
    /// workers' library.
    Shadowed(PathBuf),
}

/// A value of this type exists only if cudarc has loaded the library that the workers will load.
pub struct Cuda {
    pub path: Option<PathBuf>,
    init: Init,
}

impl Cuda {
    pub fn load() -> Result<Self, LoadFailure> {
        // SAFETY: loading runs the library's constructors, which is what a probe process is for.
        let library = unsafe { Library::new(DRIVER) }.map_err(unloadable)?;
        // SAFETY: this is `cuInit`'s signature, and the library is never unloaded.
        let init = *unsafe { library.get::<Init>("cuInit") }.map_err(unloadable)?;
        mem::forget(library);
        let path = file_holding(init as *const c_void);
        // SAFETY: as above.
        let is_the_same =
            unsafe { symbol::<Init>("cuInit") }.is_some_and(|other| ptr::fn_addr_eq(init, other));
        match path {
            Some(path) if !is_the_same => Err(LoadFailure::Shadowed(path)),
            path => Ok(Self { path, init }),
        }
    }

    /// The newest CUDA that the driver supports. The call works even if `cuInit` fails.
    pub fn version(&self) -> Option<(u32, u32)> {
        let mut version = 0;
        // SAFETY: it writes one integer.
        check(unsafe { sys::cuDriverGetVersion(&raw mut version) }).ok()?;
        let version = u32::try_from(version).ok().filter(|version| *version > 0)?;
        Some((version / 1000, version % 1000 / 10))
    }

    /// Runs `cuInit` and lists the GPUs. It creates no context.
    pub fn gpus(&self) -> Result<Vec<Gpu>, Error> {
        // SAFETY: `cuInit` takes only its flags, which must be 0.
        match unsafe { (self.init)(0) } {
            0 => (0..result::device::get_count()?)
                .map(|ordinal| Ok(Gpu(result::device::get(ordinal)?)))
                .collect(),
            code => Err(Error(code)),
        }
    }

    /// The error as text, such as "error 2, out of memory".
    pub fn describe(&self, Error(code): Error) -> String {
        let mut words: *const c_char = ptr::null();
        // SAFETY: this is its signature. It leaves null or a static C string in `words`.
        let words = unsafe {
            if let Some(ask) =
                symbol::<unsafe extern "C" fn(u32, *mut *const c_char) -> u32>("cuGetErrorString")
            {
                ask(code, &raw mut words);
            }
            (!words.is_null()).then(|| CStr::from_ptr(words).to_string_lossy())
        };
        words.map_or(format!("error {code}"), |words| format!("error {code}, {words}"))
    }
}

/// A function of the library that cudarc chose, if the library has that function.
///
/// # Safety
/// `F` must be the function's type.
unsafe fn symbol<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: the caller guarantees the type, and cudarc never unloads its library.
    unsafe { sys::culib().get::<F>(name) }.ok().map(|function| *function)
}

fn unloadable(error: libloading::Error) -> LoadFailure {
    let loader_error = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
    let is_absent = loader_error.starts_with(DRIVER) && loader_error.ends_with("No such file or directory");
    LoadFailure::Unloadable((!is_absent).then_some(loader_error))
}

fn file_holding(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain data, and on success its name is a C string owned by the loader.
    let name = unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        (libc::dladdr(address, &raw mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))?
    };
    std::path::absolute(OsStr::from_bytes(name.to_bytes())).ok()
}

/// A handle that `cuDeviceGet` gave.
#[derive(Clone, Copy)]
pub struct Gpu(sys::CUdevice);

impl Gpu {
    pub fn describe(self) -> Result<Device, Error> {
        let name = result::device::get_name(self.0)?;
        let kind = if name.contains(" MIG ") { "MIG" } else { "GPU" };
        Ok(Device {
            uuid: format!("{kind}-{}", self.uuid()?),
            name,
            // SAFETY: the handle came from the driver.
            memory_bytes: unsafe { result::device::total_mem(self.0) }? as u64,
            compute_capability: (
                self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            pci_address: self.pci_address().ok(),
        })
    }

    /// Only the newer call, from R470 on, distinguishes MIG instances.
    fn uuid(self) -> Result<Uuid, Error> {
        type GetUuid = unsafe extern "C" fn(*mut [u8; 16], sys::CUdevice) -> u32;
        const NOT_SUPPORTED: u32 = 801;
        let mut bytes = [0; 16];
        // SAFETY: both calls have this signature, and write 16 bytes.
        let code = unsafe {
            let get = symbol::<GetUuid>("cuDeviceGetUuid_v2").or_else(|| symbol("cuDeviceGetUuid"));
            get.map_or(NOT_SUPPORTED, |get| get(&raw mut bytes, self.0))
        };
        if code == 0 { Ok(Uuid::from_bytes(bytes)) } else { Err(Error(code)) }
    }

    fn pci_address(self) -> Result<String, Error> {
        let domain = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?;
        let bus = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?;
        let slot = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?;
        Ok(format!("{domain:04x}:{bus:02x}:{slot:02x}.0"))
    }

    fn attribute(self, attribute: Attribute) -> Result<u32, Error> {
        // SAFETY: the handle came from the driver.
        Ok(unsafe { result::device::get_attribute(self.0, attribute) }?.cast_unsigned())
    }

    pub fn can_access(self, peer: Self) -> Result<bool, Error> {
        let mut can = 0;
        // SAFETY: it writes one integer.
        check(unsafe { sys::cuDeviceCanAccessPeer(&raw mut can, self.0, peer.0) })?;
        Ok(can != 0)
    }
}

/// A GPU's primary context with one buffer of 32-bit words.
pub struct Workspace {
    gpu: Gpu,
    context: sys::CUcontext,
    buffer: sys::CUdeviceptr,
    words: usize,
}

// SAFETY: a context may be used from any thread, and every method first makes it current.
unsafe impl Send for Workspace {}

impl Workspace {
    pub fn new(gpu: Gpu, words: usize) -> Result<Self, Error> {
        // SAFETY: the handle came from the driver.
        unsafe {
            let context = result::primary_ctx::retain(gpu.0)?;
            result::ctx::set_current(context)?;
            Ok(Self { gpu, context, buffer: result::malloc_sync(words * size_of::<u32>())?, words })
        }
    }

    fn enter(&self) -> Result<(), Error> {
        // SAFETY: the context lives as long as `self`.
        Ok(unsafe { result::ctx::set_current(self.context) }?)
    }

    pub fn write(&self, words: &[u32]) -> Result<(), Error> {
        self.enter()?;
        // SAFETY: the slice is as long as the buffer.
        unsafe { result::memcpy_htod_sync(self.buffer, &words[..self.words]) }?;
        // From pageable memory the call returns before the data has arrived.
        Ok(result::ctx::synchronize()?)
    }

    pub fn read(&self) -> Result<Vec<u32>, Error> {
        self.enter()?;
        let mut words = vec![0; self.words];
        // SAFETY: the vector is as long as the buffer.
        unsafe { result::memcpy_dtoh_sync(&mut words, self.buffer) }?;
        Ok(words)
    }

    /// Compiles `ptx` and runs its `entry` with one thread for each word, in whole blocks.
    ///
    /// # Safety
    /// The kernel must take only the buffer's address, and each thread must access only its own word.
    pub unsafe fn run(&self, ptx: &CStr, entry: &CStr) -> Result<(), Error> {
        const BLOCK: u32 = 256;
        self.enter()?;
        let grid = (self.words as u32 / BLOCK, 1, 1);
        let mut buffer = self.buffer;
        let mut parameters = [(&raw mut buffer).cast()];
        // SAFETY: the text ends in a NUL, the module lives as long as the context, and the caller guarantees
        // that the kernel is safe.
        unsafe {
            let module = result::module::load_data(ptx.as_ptr().cast())?;
            let kernel = result::module::get_function(module, entry.to_owned())?;
            result::launch_kernel(kernel, grid, (BLOCK, 1, 1), 0, ptr::null_mut(), &mut parameters)?;
        }
        Ok(result::ctx::synchronize()?)
    }

    /// Copies this buffer to `peer`'s buffer with peer access on, so that the data does not pass through the host.
    pub fn send_to(&self, peer: &Self) -> Result<(), Error> {
        self.enter()?;
        let bytes = self.words.min(peer.words) * size_of::<u32>();
        // SAFETY: both contexts are alive, and both buffers hold `bytes`.
        unsafe {
            check(sys::cuCtxEnablePeerAccess(peer.context, 0))?;
            check(sys::cuMemcpyPeer(peer.buffer, peer.context, self.buffer, self.context, bytes))?;
            result::ctx::synchronize()?;
            // Without an NVSwitch a GPU can have only eight peers at a time.
            check(sys::cuCtxDisablePeerAccess(peer.context))
        }
    }
}

/// If the memory were freed only at the probe's exit, the next launch could still find it in use.
impl Drop for Workspace {
    fn drop(&mut self) {
        // SAFETY: this is the only release of what `new` retained, and it frees the buffer too.
        let _ = unsafe { result::primary_ctx::release(self.gpu.0) };
    }
}
