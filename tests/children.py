"""Running part of a test in a forked child, where a crash or a hang fails only that test."""

import multiprocessing
import traceback

FORK = multiprocessing.get_context("fork")


class ChildDied(AssertionError):
    """The child crashed or hung."""


def in_child(function, *arguments, patience=120):
    """What the function returns or raises. It may not return tensors, which die with the child."""

    def run():
        try:
            sender.send((function(*arguments), None))
        except Exception as error:
            error.add_note(traceback.format_exc())
            sender.send((None, error))

    receiver, sender = FORK.Pipe(duplex=False)
    child = FORK.Process(target=run)
    child.start()
    sender.close()
    try:
        if not receiver.poll(patience):
            raise ChildDied("the child hangs")
        result, error = receiver.recv()
    except EOFError:
        child.join()
        raise ChildDied(f"the child ended with exit code {child.exitcode}") from None
    finally:
        child.kill()
        child.join()
    if error:
        raise error
    return result
