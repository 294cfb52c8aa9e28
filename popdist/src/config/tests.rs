use super::{variables::Variables, *};

fn with<T>(assignments: &str, read: fn(Variables) -> T) -> T {
    read(Variables(&|name| {
        let mut pairs = assignments.split(' ').filter_map(|a| a.split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
    }))
}

fn read(assignments: &str) -> Config {
    with(assignments, Config::read).unwrap()
}

fn rendezvous(assignments: &str) -> String {
    read(assignments).rendezvous.unwrap()
}

const SRUN: &str = "SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=0 SLURM_STEP_ID=0 \
    SLURM_JOB_ID=12 SLURM_STEP_NUM_NODES=4 SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=2(x3),1";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 \
    OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2";
const TORCHRUN: &str = "RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=node";

#[test]
fn a_bare_process_and_a_batch_script_are_jobs_of_one() {
    for assignments in [
        "",
        "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=3",
        "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=4294967290",
    ] {
        assert_eq!(with(assignments, Scheduler::find), None);
        assert_eq!(read(assignments).topology, Topology::single());
    }
}

#[test]
fn settings_survive_the_environment() {
    let topology = Topology::new(3, 7, 2).unwrap().with_host(0, 1).unwrap();
    let mut config = Config::new(topology.with_ipus_per_replica(2).unwrap());
    config.rendezvous = Some("[::1]:4000,node:4000".into());
    config.secret = Some(Secret::random().unwrap());
    config.generation = 3;
    config.transport = Transport::Tcp;
    config.timeout = Duration::from_millis(1500);
    config.host_subnet = Some("10.0.0.0/8".parse().unwrap());
    config.launched = true;
    config.encryption = super::Encryption::Off;
    (
        config.elasticity.is_open,
        config.elasticity.healing_replicas,
    ) = (true, Some(9));
    let pairs = config.variables().into_iter();
    let assignments: Vec<_> = pairs.map(|(n, value)| format!("{n}={value}")).collect();
    assert!(assignments.contains(&"POPDIST_REPLICA_INDEX_OFFSET=5".into()));
    let back = read(&format!("{} {SRUN}", assignments.join(" ")));
    assert_eq!(format!("{back:?}"), format!("{config:?}"));
    assert_eq!(back.secret, config.secret);
}

#[test]
fn slurm_meets_on_the_first_node() {
    for (list, host) in [
        ("n[008-011]", "n008:"),
        ("a,b[1-3]", "a:"),
        ("r[2,4]n[07-08].lan,z", "r2n07.lan:"),
    ] {
        let found = rendezvous(&format!("{SRUN} SLURM_STEP_NODELIST={list}"));
        assert!(found.starts_with(host), "{found}");
    }
    let expected = Topology::new(7, 7, 6).unwrap().with_host(0, 1).unwrap();
    assert_eq!(read(SRUN).topology, expected);
}

#[test]
fn mpirun_meets_on_its_own_host_and_wins_over_slurm() {
    let five = format!("{MPIRUN} PMIX_NAMESPACE=prterun-my-node-77@1 {SRUN}");
    assert_eq!(with(&five, Scheduler::find), Some(Scheduler::OpenMpi));
    assert!(rendezvous(&five).starts_with("my-node:"));
    let four = "PMIX_NAMESPACE=9 OMPI_MCA_orte_hnp_uri=9.0;tcp://10.0.0.5,10.1.0.5:4711";
    assert!(rendezvous(&format!("{MPIRUN} {four}")).starts_with("10.0.0.5:"));
}

#[test]
fn jobs_on_one_host_need_no_port_and_differ() {
    let [first, second] = [1, 2].map(|port| rendezvous(&format!("{TORCHRUN} MASTER_PORT={port}")));
    assert!(first.starts_with('@'));
    assert_ne!(first, second);
}

#[test]
fn kubernetes_meets_at_the_first_pod() {
    let pod = "JOB_COMPLETION_INDEX=2 HOSTNAME=my-job-2";
    let found = rendezvous(&format!("{pod} POPDIST_NUM_INSTANCES=3"));
    assert_eq!(found, "my-job-0.my-job:29411");
    let error = with(pod, Config::read).unwrap_err().to_string();
    assert!(error.contains("POPDIST_NUM_INSTANCES"), "{error}");
}

#[test]
fn a_bad_value_is_named() {
    for assignment in [
        "POPDIST_TIMEOUT=nan",
        "POPDIST_COLLECTIVE_TIMEOUT=-1",
        "POPDIST_TRANSPORT=udp",
        "POPDIST_NUM_TOTAL_REPLICAS=two",
        "POPDIST_HOST_SUBNET=10.0.0.0/33",
    ] {
        let error = with(assignment, Config::read).unwrap_err().to_string();
        assert!(error.contains(assignment.split('=').next().unwrap()));
    }
}

#[test]
fn an_impossible_layout_quotes_its_variables() {
    for assignments in [
        "RANK=5 WORLD_SIZE=2",
        "RANK=0 WORLD_SIZE=2 LOCAL_RANK=3 LOCAL_WORLD_SIZE=2",
        "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=3 POPDIST_NUM_TOTAL_REPLICAS=2",
        "POPDIST_NUM_IPUS_PER_REPLICA=0",
    ] {
        let error = with(assignments, Config::read).unwrap_err().to_string();
        let quoted = format!(" ({})", assignments.replace(' ', ", "));
        assert!(error.ends_with(&quoted), "{error}");
    }
}

#[test]
fn a_list_of_loopback_addresses_is_local_with_spaces_too() {
    assert!(is_local("127.0.0.1:4000, [::1]:4000"));
    assert!(!is_local("127.0.0.1:4000, node:4000"));
}

#[test]
fn a_subnet_holds_its_addresses_only() {
    let subnet: Subnet = "10.1.2.0/23".parse().unwrap();
    for (address, inside) in [("10.1.3.255", true), ("10.1.4.0", false), ("::1", false)] {
        assert_eq!(subnet.contains(address.parse().unwrap()), inside);
    }
}
