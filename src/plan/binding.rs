//! The CPU affinity of each worker. The modes have the same meaning as in torchrun, with one exception:
//! CPUs are divided only among the GPUs that get a worker, so no CPU is reserved for an idle GPU.

use crate::facts::gpu::Device;
use crate::facts::host::Host;
use crate::facts::host::topology::Topology;
use crate::request::Binding;

/// Why a worker is not bound, and can use all of the launcher's CPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unbound {
    /// sysfs does not report which NUMA node its GPU is on.
    UnknownNode,
    NoCpusOn {
        node: u32,
    },
    TooFewCores {
        node: u32,
        cores: usize,
        gpus: usize,
    },
}

/// The CPUs of each worker, given each worker's GPU. `None` leaves it unbound.
pub fn cpus(binding: Binding, host: &Host, gpus: &[Device]) -> Vec<Option<Vec<usize>>> {
    decide(binding, host, gpus).into_iter().map(Result::ok).collect()
}

pub fn decide(binding: Binding, host: &Host, gpus: &[Device]) -> Vec<Result<Vec<usize>, Unbound>> {
    let Some(topology) = &host.topology else { return vec![Err(Unbound::UnknownNode); gpus.len()] };
    let node_of = |gpu: &Device| topology.devices.get(gpu.pci_address.as_ref()?).copied();
    let nodes: Vec<_> = gpus.iter().map(node_of).collect();
    let for_worker = |(worker, node): (usize, &Option<u32>)| {
        let neighbours = |among: &[Option<u32>]| among.iter().filter(|other| *other == node).count();
        let position = NumaPosition {
            node: node.ok_or(Unbound::UnknownNode)?,
            index: neighbours(&nodes[..worker]),
            of: neighbours(&nodes),
        };
        position.cpus(binding, topology)
    };
    nodes.iter().enumerate().map(for_worker).collect()
}

/// A worker's position among the workers whose GPUs are on the same NUMA node.
struct NumaPosition {
    node: u32,
    index: usize,
    of: usize,
}

impl NumaPosition {
    fn cpus(&self, binding: Binding, topology: &Topology) -> Result<Vec<usize>, Unbound> {
        let Self { node, index, of } = *self;
        let node_cpus = topology.nodes.get(&node).ok_or(Unbound::UnknownNode)?;
        let first = node_cpus.first().ok_or(Unbound::NoCpusOn { node })?;
        let chosen = match binding {
            Binding::Node => Some(node_cpus.clone()),
            Binding::Socket => topology.sockets.iter().find(|socket| socket.contains(first)).cloned(),
            Binding::Exclusive => {
                let cores = within(&topology.cores, node_cpus);
                let (each, remainder) = (cores.len() / of, cores.len() % of);
                if each == 0 {
                    return Err(Unbound::TooFewCores { node, cores: cores.len(), gpus: of });
                }
                let start = |index: usize| index * each + index.min(remainder);
                Some(cores[start(index)..start(index + 1)].concat())
            }
            Binding::CoreComplex => {
                let mut caches = within(&topology.caches, node_cpus);
                caches.sort_by_key(|cache| std::cmp::Reverse(cache.len()));
                caches.into_iter().cycle().nth(index)
            }
        };
        let mut chosen = chosen.ok_or(Unbound::UnknownNode)?;
        chosen.sort_unstable();
        Ok(chosen)
    }
}

/// Each group reduced to its CPUs that are in `cpus`. Empty groups are dropped.
fn within(groups: &[Vec<usize>], cpus: &[usize]) -> Vec<Vec<usize>> {
    let parts =
        groups.iter().map(|group| group.iter().copied().filter(|cpu| cpus.contains(cpu)).collect::<Vec<_>>());
    parts.filter(|part| !part.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One socket with two nodes. Node 0 has three cores of two threads, in a small and a large
    /// cache; we were given one core of node 1, and none of node 2.
    fn bind(binding: Binding, addresses: &[&str]) -> Vec<Result<Vec<usize>, Unbound>> {
        let topology = Topology {
            nodes: [(0, vec![0, 1, 2, 8, 9, 10]), (1, vec![4, 12]), (2, vec![])].into(),
            sockets: vec![vec![0, 1, 2, 4, 8, 9, 10, 12]],
            caches: vec![vec![0, 8], vec![1, 2, 9, 10], vec![4, 12]],
            cores: vec![vec![0, 8], vec![1, 9], vec![2, 10], vec![4, 12]],
            devices: [("a".into(), 0), ("b".into(), 1), ("c".into(), 2)].into(),
        };
        let gpu = |address: &&str| Device { pci_address: Some((*address).into()), ..Device::default() };
        let gpus: Vec<_> = addresses.iter().map(gpu).collect();
        decide(binding, &Host { topology: Some(topology), ..Host::default() }, &gpus)
    }

    #[test]
    fn each_mode_takes_its_share_of_the_node() {
        let node = vec![0, 1, 2, 8, 9, 10];
        let socket = vec![0, 1, 2, 4, 8, 9, 10, 12];
        for (binding, expected) in [
            (Binding::Node, [node.clone(), vec![4, 12], node]),
            (Binding::Socket, [socket.clone(), socket.clone(), socket]),
            (Binding::Exclusive, [vec![0, 1, 8, 9], vec![4, 12], vec![2, 10]]),
            (Binding::CoreComplex, [vec![1, 2, 9, 10], vec![4, 12], vec![0, 8]]),
        ] {
            assert_eq!(bind(binding, &["a", "b", "a"]), expected.map(Ok), "{binding:?}");
        }
    }

    #[test]
    fn too_few_caches_are_shared_but_too_few_cores_are_not() {
        assert_eq!(bind(Binding::CoreComplex, &["b", "b"]), [Ok(vec![4, 12]), Ok(vec![4, 12])]);
        assert_eq!(
            bind(Binding::Exclusive, &["b", "b"])[0],
            Err(Unbound::TooFewCores { node: 1, cores: 1, gpus: 2 })
        );
    }

    #[test]
    fn a_worker_with_no_cpus_near_its_gpu_leaves_the_others_bound() {
        let expected = [Err(Unbound::NoCpusOn { node: 2 }), Err(Unbound::UnknownNode), Ok(vec![4, 12])];
        assert_eq!(bind(Binding::Node, &["c", "elsewhere", "b"]), expected);
    }
}
