//! The Rust API, with two ranks as threads over a real agent.
#![allow(unsafe_code)]

use crossdock::{
    AllToAll, Array, Communicator, ErrorKind, Init, Out, Rank, Receive, Reduction, Result, View,
};

include!("support/agent.rs");

fn rank(comm: &Communicator) -> Result<()> {
    let me = comm.rank();
    let (input, splits): (&[i32], _) = [(&[1, 1, 1, 1, 3, 3][..], [4, 2]), (&[2, 2, 2, 4][..], [3, 1])][me];
    let (expected, counts): (&[i32], _) =
        [(&[1, 1, 1, 1, 2, 2, 2][..], [4, 3]), (&[3, 3, 4][..], [2, 1])][me];
    let (output, received) = comm.all_to_all(input, Some(&splits))?;
    assert_eq!((output.as_slice::<i32>()?, &received[..]), (expected, &counts[..]));

    let mut short = vec![0; expected.len() - me];
    let options = AllToAll { splits: Some(&splits), ..AllToAll::default() };
    let error = comm.all_to_all_into(input, &mut short[..], options).unwrap_err();
    assert_eq!((error.kind, error.ranks), (ErrorKind::Mismatch, vec![Rank(1)]));

    let mut rows = comm.empty::<f32>(&[2, 100_000])?;
    rows.as_mut_slice()?.fill(me as f32 + 1.0);
    let reversed = comm.split(&[vec![1, 0]], None)?;
    let (output, _) = reversed.all_to_all(&rows, None)?;
    assert_eq!(
        (output.shape(), output.as_slice::<f32>()?[99_999..][..2].to_vec()),
        (&[2, 100_000][..], vec![2.0, 1.0])
    );
    let sum = comm.subgroup()?.all_reduce(View::from(&rows), Reduction::Sum, Out::Pool, None)?.unwrap();
    assert!(sum.as_slice::<f32>()?.iter().all(|&value| value == 3.0));

    let address = rows.address();
    comm.hand_over(rows, "k".into())?;
    let rows = comm.recv(me, "k".into(), Receive::default())?.array.unwrap();
    assert_eq!(rows.into_address(), address);
    Array::from_address(address)?.free()?;
    for wrong in [address, address + 256, input.as_ptr().addr()] {
        assert!(Array::from_address(wrong).unwrap_err().message.contains("not a live allocation"));
    }
    comm.barrier(None)
}

#[test]
fn the_rust_api_gives_the_right_answers() {
    let _agent = start_agent(2);
    let run = |number| move || rank(&Init { rank: Some(number), ..Init::default() }.join()?);
    for thread in [0, 1].map(|number| std::thread::spawn(run(number))) {
        thread.join().unwrap().unwrap();
    }
}
