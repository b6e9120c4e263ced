"""What a model file takes on a board. Nothing is run: the program is planned, and counted."""

from prunery.export.board.program import BoardProgram
from prunery.runs.boards import Board
from prunery.runs.result import BoardFigures


def board_figures(program: BoardProgram, board: Board) -> BoardFigures:
    instructions = round(program.instructions(board.core))
    return {
        "ram_bytes": program.ram_bytes,
        "flash_bytes": program.flash_bytes,
        "board_instructions": instructions,
        "board_ms": board.milliseconds(instructions),
    }
