//! The server's calls in a `libpmix` that is loaded at run time. They are alike in versions 3 to 6.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::{OnceLock, mpsc};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

const SUCCESS: c_int = 0;
const NOT_FOUND: c_int = -46;
const NOT_SUPPORTED: c_int = -47;
/// The work is done, so no callback follows.
const OPERATION_SUCCEEDED: c_int = -157;
const ALL_RANKS: u32 = u32::MAX - 1;
/// More than any version has. The library reads as many as it knows.
const MODULE_SLOTS: usize = 64;

type Opaque = *mut c_void;
type Done = Option<unsafe extern "C" fn(c_int, Opaque)>;
type Release = Option<unsafe extern "C" fn(Opaque)>;
type Deliver = unsafe extern "C" fn(c_int, *const u8, usize, Opaque, Release, Opaque);
type Receive = unsafe extern "C" fn(c_int, *const u8, usize, Opaque);

/// What the library tells its host, on a thread of its own.
pub(super) enum Call {
    Connected(u32),
    Finalized(u32),
    Aborted(u32, c_int),
    Spawn(u32),
    Names(u32),
    /// With the ranks, or none for all, and their data.
    Fence(Vec<u32>, Vec<u8>, Completion),
    Fetch(u32, Completion),
    /// The answer to [`Server::fetch`], with its arguments.
    Fetched(u32, usize, Option<Vec<u8>>),
}

static HOST: OnceLock<Box<dyn Fn(Call) + Send + Sync>> = OnceLock::new();

/// Hands data back to the library.
pub(super) struct Completion(Deliver, usize);

impl Completion {
    pub fn complete(self, data: Option<Vec<u8>>) {
        unsafe extern "C" fn release(data: Opaque) {
            // SAFETY: this is the box below, which the library gives back once.
            drop(unsafe { Box::from_raw(data.cast::<Vec<u8>>()) });
        }
        let status = if data.is_some() { SUCCESS } else { NOT_FOUND };
        let data = Box::new(data.unwrap_or_default());
        let (start, len) = (
            if data.is_empty() {
                null()
            } else {
                data.as_ptr()
            },
            data.len(),
        );
        let owner = Box::into_raw(data).cast();
        // SAFETY: the library gave both to be used once, and the bytes live until it releases them.
        unsafe { self.0(status, start, len, self.1 as Opaque, Some(release), owner) };
    }
}

pub(super) enum Value {
    Flag(bool),
    Text(String),
    Short(u16),
    Count(u32),
    Rank(u32),
    Table(Vec<(&'static str, Value)>),
}

#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: TypedValue,
}

#[repr(C)]
struct TypedValue {
    kind: u16,
    /// A union. Both supported kinds of processor keep a small number in the first bytes.
    data: [usize; 3],
}

#[repr(C)]
struct DataArray {
    kind: u16,
    size: usize,
    array: *mut Info,
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = [0; N];
    bytes[..N - 1]
        .iter_mut()
        .zip(text.bytes())
        .for_each(|(place, byte)| *place = byte);
    bytes
}

/// The library may keep pointers into these, so they last as long as the process.
fn infos(entries: Vec<(&str, Value)>) -> &'static mut [Info] {
    let info = |(key, value)| {
        let (kind, word) = match value {
            Value::Flag(flag) => (1, usize::from(flag)),
            Value::Text(text) => (
                3,
                CString::new(text).unwrap_or_default().into_raw() as usize,
            ),
            Value::Short(number) => (13, number.into()),
            Value::Count(number) => (14, number as usize),
            Value::Rank(number) => (40, number as usize),
            Value::Table(entries) => {
                let (kind, size, array) = (24, entries.len(), infos(entries).as_mut_ptr());
                (
                    39,
                    Box::into_raw(Box::new(DataArray { kind, size, array })) as usize,
                )
            }
        };
        let data = [word, 0, 0];
        Info {
            key: padded(key),
            flags: 0,
            value: TypedValue { kind, data },
        }
    };
    Vec::from_iter(entries.into_iter().map(info)).leak()
}

pub(super) struct Server {
    library: &'static Library,
    namespace: [u8; 256],
}

impl Server {
    /// The last of `files` has the server, and needs those before it.
    pub fn start(
        files: &[PathBuf],
        namespace: &str,
        settings: Vec<(&str, Value)>,
        host: impl Fn(Call) + Send + Sync + 'static,
    ) -> Result<Self, String> {
        let mut last = None;
        for file in files {
            // SAFETY: the user's program has loaded the same files, and they are never unloaded.
            let library = unsafe { Library::open(Some(file), RTLD_LAZY | RTLD_GLOBAL) };
            last = Some(&*Box::leak(Box::new(library.map_err(explain)?)));
        }
        let server = Self {
            library: last.ok_or("no library was found")?,
            namespace: padded(namespace),
        };
        HOST.get_or_init(|| Box::new(host));
        let mut module = vec![null::<()>(); MODULE_SLOTS];
        module[..5].copy_from_slice(&[
            connected as _,
            finalized as _,
            abort as _,
            fence as _,
            fetch as _,
        ]);
        module[5..9].copy_from_slice(&[names as _, names as _, names as _, spawn as _]);
        // Without this one, the library would not remove the files that its clients name to it.
        module[19] = job_control as _;
        let settings = infos(settings);
        type Init = unsafe extern "C" fn(*mut *const (), *mut Info, usize) -> c_int;
        // SAFETY: this is its signature, and the table has the order of `pmix_server_module_t`.
        let status = unsafe {
            let init: Init = server.function("PMIx_server_init")?;
            init(
                module.leak().as_mut_ptr(),
                settings.as_mut_ptr(),
                settings.len(),
            )
        };
        check("PMIx_server_init", status).map(|()| server)
    }

    /// # Safety
    /// `F` must be the function's type.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: as above. The library is never unloaded.
        unsafe { self.library.get::<F>(name) }
            .map(|it| *it)
            .map_err(explain)
    }

    fn process(&self, rank: u32) -> &'static Process {
        let namespace = self.namespace;
        Box::leak(Box::new(Process { namespace, rank }))
    }

    pub fn register(
        &self,
        ranks: std::ops::Range<u32>,
        facts: Vec<(&str, Value)>,
    ) -> Result<(), String> {
        type Job = unsafe extern "C" fn(*const u8, c_int, *mut Info, usize, Done, Opaque) -> c_int;
        type Client = unsafe extern "C" fn(&Process, u32, u32, Opaque, Done, Opaque) -> c_int;
        // SAFETY: these are their signatures.
        let (job, client): (Job, Client) = unsafe {
            (
                self.function("PMIx_server_register_nspace")?,
                self.function("PMIx_server_register_client")?,
            )
        };
        let (name, facts, count) = (self.namespace.as_ptr(), infos(facts), ranks.len() as c_int);
        // SAFETY: the name ends with a zero, and `facts` is an array of that length.
        let call =
            |done, data| unsafe { job(name, count, facts.as_mut_ptr(), facts.len(), done, data) };
        check("PMIx_server_register_nspace", wait_for(call))?;
        let (user, group) = (
            rustix::process::geteuid().as_raw(),
            rustix::process::getegid().as_raw(),
        );
        for rank in ranks {
            // SAFETY: the server's object may be null.
            let call = |done, data| unsafe {
                client(self.process(rank), user, group, null_mut(), done, data)
            };
            check("PMIx_server_register_client", wait_for(call))?;
        }
        Ok(())
    }

    /// The `NAME=VALUE` of each variable that the library would give to a client.
    pub fn variables(&self, rank: u32) -> Result<Vec<String>, String> {
        type SetupFork = unsafe extern "C" fn(&Process, *mut *mut *const c_char) -> c_int;
        let mut list = null_mut();
        // SAFETY: this is its signature. It makes a list of C strings that ends with a null pointer.
        unsafe {
            let setup: SetupFork = self.function("PMIx_server_setup_fork")?;
            check(
                "PMIx_server_setup_fork",
                setup(self.process(rank), &mut list),
            )?;
            let entries =
                (0..).map_while(|at| list.add(at).as_ref()?.as_ref().map(|_| *list.add(at)));
            Ok(entries
                .map(|it| std::ffi::CStr::from_ptr(it).to_string_lossy().into())
                .collect())
        }
    }

    /// Asks for what the local `rank` has published. The answer is a [`Call::Fetched`].
    pub fn fetch(&self, rank: u32, asker: usize) -> Result<(), String> {
        unsafe extern "C" fn receive(status: c_int, start: *const u8, len: usize, own: Opaque) {
            // SAFETY: this is the box below, and the library lends the bytes for this call.
            let (own, data) = unsafe {
                (
                    Box::from_raw(own.cast::<(u32, usize)>()),
                    view(start, len).to_vec(),
                )
            };
            tell(Call::Fetched(
                own.0,
                own.1,
                (status == SUCCESS).then_some(data),
            ));
        }
        type Request = unsafe extern "C" fn(&Process, Receive, Opaque) -> c_int;
        let own = Box::into_raw(Box::new((rank, asker))).cast();
        // SAFETY: this is its signature.
        let status = unsafe {
            self.function::<Request>("PMIx_server_dmodex_request")?(
                self.process(rank),
                receive,
                own,
            )
        };
        check("PMIx_server_dmodex_request", status)
    }

    /// Removes the clients' files, such as their shared memory.
    pub fn finalize(self) {
        // SAFETY: this is its signature, and the server is not used again.
        unsafe {
            if let Ok(finalize) =
                self.function::<unsafe extern "C" fn() -> c_int>("PMIx_server_finalize")
            {
                finalize();
            }
        }
    }
}

fn explain(error: libloading::Error) -> String {
    std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
}

fn check(call: &str, status: c_int) -> Result<(), String> {
    match status {
        SUCCESS | OPERATION_SUCCEEDED => Ok(()),
        _ => Err(format!("{call} failed with status {status}")),
    }
}

/// Makes a call that may report its status later.
fn wait_for(call: impl FnOnce(Done, Opaque) -> c_int) -> c_int {
    unsafe extern "C" fn done(status: c_int, sender: Opaque) {
        // SAFETY: this is the box below, which the library gives back once.
        let _ = unsafe { Box::from_raw(sender.cast::<mpsc::Sender<c_int>>()) }.send(status);
    }
    let (sender, statuses) = mpsc::channel::<c_int>();
    match call(Some(done), Box::into_raw(Box::new(sender)).cast()) {
        SUCCESS => statuses.recv().unwrap_or(NOT_FOUND),
        status => status,
    }
}

/// # Safety
/// Unless `start` is null, it must point to `len` values.
unsafe fn view<'a, T>(start: *const T, len: usize) -> &'a [T] {
    if start.is_null() {
        return &[];
    }
    // SAFETY: as above.
    unsafe { std::slice::from_raw_parts(start, len) }
}

fn tell(call: Call) {
    HOST.get().expect("it is set before the server starts")(call);
}

// A callback declares only the leading arguments that it reads, which C's conventions allow.

extern "C" fn connected(process: &Process) -> c_int {
    tell(Call::Connected(process.rank));
    OPERATION_SUCCEEDED
}

extern "C" fn finalized(process: &Process) -> c_int {
    tell(Call::Finalized(process.rank));
    OPERATION_SUCCEEDED
}

extern "C" fn abort(process: &Process, _: Opaque, code: c_int) -> c_int {
    tell(Call::Aborted(process.rank, code));
    OPERATION_SUCCEEDED
}

extern "C" fn names(process: &Process) -> c_int {
    tell(Call::Names(process.rank));
    NOT_SUPPORTED
}

extern "C" fn spawn(process: &Process) -> c_int {
    tell(Call::Spawn(process.rank));
    NOT_SUPPORTED
}

extern "C" fn job_control() -> c_int {
    NOT_SUPPORTED
}

unsafe extern "C" fn fence(
    processes: *const Process,
    count: usize,
    _: *const Info,
    _: usize,
    start: *const u8,
    len: usize,
    deliver: Deliver,
    own: Opaque,
) -> c_int {
    // SAFETY: the library lends both arrays for this call.
    let (processes, data) = unsafe { (view(processes, count), view(start, len).to_vec()) };
    let mut ranks = Vec::from_iter(processes.iter().map(|it| it.rank));
    ranks.sort_unstable();
    if ranks.contains(&ALL_RANKS) {
        ranks.clear();
    }
    tell(Call::Fence(ranks, data, Completion(deliver, own as usize)));
    SUCCESS
}

extern "C" fn fetch(
    process: &Process,
    _: *const Info,
    _: usize,
    deliver: Deliver,
    own: Opaque,
) -> c_int {
    tell(Call::Fetch(process.rank, Completion(deliver, own as usize)));
    SUCCESS
}
