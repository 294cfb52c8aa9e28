//! Real MPI programs, from MPICH and from Open MPI 4 and 5, beside their own launchers.

use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;

use crate::common::{BINARY, Finished, Run, command, poprun, wait_for};
use crate::network::Network;
use crate::peer;

struct Library {
    /// `sum.c`, built with it.
    program: PathBuf,
    mpirun: PathBuf,
    options: &'static str,
    shared_object: PathBuf,
}

fn libraries(folder: &Path) -> [Library; 3] {
    let as_root = "--allow-run-as-root --oversubscribe";
    // Open MPI 4 has the binary interface of 5, so it can do without headers of its own.
    let system = format!("/usr/lib/{}-linux-gnu/libmpi.so.40", std::env::consts::ARCH);
    let libraries = [
        (
            "mpich",
            peer("mpich/lib/libmpi.so.12"),
            peer("mpich/bin/mpiexec"),
            "",
        ),
        (
            "ompi5",
            peer("ompi5/lib/libmpi.so.40"),
            peer("ompi5/bin/mpirun"),
            as_root,
        ),
        ("ompi5", system.into(), "mpirun.openmpi".into(), as_root),
    ];
    libraries.map(|(headers, shared_object, mpirun, options)| {
        let program = folder.join(format!("sum-{}", mpirun.file_name().unwrap().display()));
        command(
            "gcc",
            concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/sum.c -o"),
        )
        .args([&program, &shared_object])
        .args(["-I".into(), peer(headers).join("include")])
        .arg(format!(
            "-Wl,-rpath,{}",
            shared_object.parent().unwrap().display()
        ))
        .run()
        .succeeds();
        Library {
            program,
            mpirun,
            options,
            shared_object,
        }
    })
}

fn lines(job: Finished) -> Vec<String> {
    job.succeeds()
        .sorted_lines()
        .into_iter()
        .map(String::from)
        .collect()
}

#[test]
#[ignore = "needs root and MPI"]
fn c_and_mpi4py_print_what_they_do_under_their_own_launcher() {
    const PYTHON: &str = "from mpi4py.MPI import COMM_WORLD as world
all = world.gather(world.rank ** 2)
world.rank or print(all)";
    let network = Network::new();
    for library in libraries(network.folder()) {
        let python = peer("env/bin/python");
        let in_c = [
            "sh",
            "-c",
            "\"$0\"; true",
            library.program.to_str().unwrap(),
        ];
        for words in [&in_c[..], &[python.to_str().unwrap(), "-c", PYTHON]] {
            let run = |launcher: &Path, options| {
                let mut job = network.on("front", launcher, &format!("{options} -np 3"));
                lines(
                    job.args(words)
                        .env("MPI4PY_LIBMPI", &library.shared_object)
                        .run(),
                )
            };
            let theirs = run(&library.mpirun, library.options);
            assert!(theirs[0] == "[0, 1, 4]" || theirs.len() == 3, "{theirs:?}");
            assert_eq!(run(BINARY.as_ref(), "--no-tags"), theirs);
        }
    }
}

#[test]
#[ignore = "needs MPI"]
fn open_mpi_yields_its_core_only_on_a_crowded_host() {
    const PYTHON: &str = "import ctypes, sys
mpi = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
mpi.MPI_Init(None, None)
print(ctypes.c_bool.in_dll(mpi, 'ompi_mpi_yield_when_idle').value)
mpi.MPI_Finalize()";
    let cores = std::thread::available_parallelism().unwrap().get();
    for ranks in [2, cores + 1] {
        let mut job = poprun(&format!("-np {ranks} --no-tags"));
        job.arg(peer("env/bin/python")).args(["-c", PYTHON]);
        let expected = if ranks > cores { "True" } else { "False" };
        assert_eq!(
            lines(job.arg(peer("ompi5/lib/libmpi.so.40")).run()),
            vec![expected; ranks]
        );
    }
}

#[test]
#[ignore = "needs root, sshd and MPI"]
fn a_job_spans_two_hosts() {
    let network = Network::new();
    // Left to itself, MPI would try the bridge that has one address on every host.
    let hosts = "--host a,b --host-subnet 192.0.2.0/24";
    for library in libraries(network.folder()) {
        // Open MPI then fetches each address when it needs it.
        for options in [
            "",
            "--mca pmix_base_async_modex 1 --mca pmix_base_collect_data 0",
        ] {
            let mut job = network.poprun(&format!("{hosts} -np 3 --no-tags {options}"));
            let expected = [(0, 2), (1, 2), (2, 1)]
                .map(|(rank, here)| format!("rank {rank} of 3, {here} on its host, sum 3"));
            assert_eq!(lines(job.arg(&library.program).run()), expected);
        }
    }
}

#[test]
#[ignore = "needs MPI"]
fn a_rank_that_aborts_or_leaves_is_named() {
    let folder = tempfile::tempdir().unwrap();
    for library in libraries(folder.path()) {
        let play = |scene| {
            poprun("-np 3")
                .arg(&library.program)
                .arg(scene)
                .run()
                .says("poprun-rs: instance 1 ")
        };
        play("abort")
            .exits_with(7)
            .says("it called MPI_Abort with code 7");
        play("leave")
            .exits_with(1)
            .says("it exited without calling MPI_Finalize");
        let other = if library.options.is_empty() {
            "pmix"
        } else {
            "pmi"
        };
        let job = poprun(&format!("-np 2 --mpi {other}"))
            .arg(&library.program)
            .run();
        assert_eq!(
            job.fails_once_with(&format!("leave out --mpi {other}\n"))
                .stdout,
            ""
        );
    }
}

#[test]
#[ignore = "needs MPI"]
fn open_mpis_shared_memory_goes_with_a_launcher_that_is_killed() {
    let folder = tempfile::tempdir().unwrap();
    let memory = tempfile::tempdir().unwrap();
    let files = || std::fs::read_dir(&memory).unwrap().count();
    for library in &libraries(folder.path())[1..] {
        let mut job = poprun("-np 2");
        job.envs(["sm", "vader"].map(|it| {
            (
                format!("OMPI_MCA_btl_{it}_backing_directory"),
                memory.path(),
            )
        }));
        let job = job.arg(&library.program).arg("stay").start();
        job.wait_for_output("staying", 2);
        assert_ne!(files(), 0);
        let libraries_of = |pid| {
            let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
            let line = maps.lines().find(|it| it.contains("/libpmix."))?;
            line.split_once('/').map(|it| it.1.to_owned())
        };
        let loaded = Vec::from_iter(job.processes().into_iter().filter_map(libraries_of));
        assert_eq!(
            loaded,
            [loaded[0].as_str(); 3],
            "the server has the ranks' own libpmix"
        );
        job.signal(Signal::SIGKILL);
        job.finish();
        wait_for("the files to go", || (files() == 0).then_some(()));
    }
}

#[test]
#[ignore = "needs root and MPI"]
fn an_instance_can_run_an_mpi_launcher_of_its_own() {
    let network = Network::new();
    for library in libraries(network.folder()) {
        let script = format!("[ $RANK = 0 ] || \"$0\" {} -np 3 \"$1\"", library.options);
        let mut job = network.poprun("-n 2 sh -c");
        let lines = lines(
            job.arg(script)
                .args([library.mpirun, library.program])
                .run(),
        );
        assert_eq!(lines[0], "[1] rank 0 of 3, 3 on its host, sum 3");
    }
}

#[test]
#[ignore = "needs root and MPI"]
fn a_batch_scripts_variables_make_no_jobs_of_one() {
    let network = Network::new();
    let batch = [
        ("SLURM_NODELIST", "front"),
        ("SLURM_JOBID", "7"),
        ("SLURM_JOB_ID", "7"),
    ];
    for library in libraries(network.folder()) {
        let job = network
            .poprun("-np 2")
            .arg(library.program)
            .envs(batch)
            .run();
        assert_eq!(lines(job)[1], "[1] rank 1 of 2, 2 on its host, sum 1");
    }
}
