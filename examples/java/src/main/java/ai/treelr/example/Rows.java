package ai.treelr.example;

import java.io.IOException;
import java.io.Writer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;

/** Files of rows and scores, for the example program. */
public record Rows(List<Map<String, Object>> records, Scorer.Layout layout) {
  /** A UTF-8 file of tab-separated cells under a line of column names. An empty cell is missing. */
  public static Rows read(Path file, Scorer.Layout layout) throws IOException {
    List<String> lines = Files.readAllLines(file);
    if (lines.size() < 2) {
      throw new IllegalArgumentException(file + " holds no rows");
    }
    List<String> header = List.of(lines.get(0).split("\t", -1));
    Map<String, Integer> places = new HashMap<>();
    for (String name : Stream.of(layout.numbers(), layout.text(), layout.ids()).flatMap(List::stream).toList()) {
      if (!header.contains(name)) {
        throw new IllegalArgumentException("The rows have no column '" + name + "'");
      }
      places.put(name, header.indexOf(name));
    }
    List<Map<String, Object>> records = new ArrayList<>();
    for (String line : lines.subList(1, lines.size())) {
      String[] cells = line.split("\t", -1);
      if (cells.length != header.size()) {
        throw new IllegalArgumentException("Row " + (records.size() + 1) + " does not have one cell for each column");
      }
      Map<String, Object> record = new HashMap<>();
      layout.numbers().forEach(name -> record.put(name, number(cells[places.get(name)], name)));
      layout.text().forEach(name -> record.put(name, cells[places.get(name)]));
      layout.ids().forEach(name -> record.put(name, id(cells[places.get(name)], name)));
      records.add(record);
    }
    return new Rows(records, layout);
  }

  /** {@code size} records from {@code first} on, starting over at the end. */
  public Scorer.Batch batch(int first, int size) {
    Scorer.Batch batch = new Scorer.Batch(size, layout);
    for (int row = 0; row < size; row++) {
      Scorer.fillByName(records.get((first + row) % records.size()), layout, batch, row);
    }
    return batch;
  }

  public static void writeScores(Path file, Scorer.Scores scores) throws IOException {
    try (Writer writer = Files.newBufferedWriter(file)) {
      for (int index = 0; index < scores.values().length; index++) {
        writer.write(scores.values()[index] + ((index + 1) % scores.model().width() == 0 ? "\n" : "\t"));
      }
    }
  }

  private static long id(String cell, String name) {
    long id = Scorer.integerId(cell);
    if (id == Scorer.UNSEEN_ID) {
      throw new IllegalArgumentException(
          "Column '%s' holds '%s', which is not an integer ID. Use --ids text".formatted(name, cell));
    }
    return id;
  }

  private static double number(String cell, String name) {
    try {
      return cell.isEmpty() ? Double.NaN : Double.parseDouble(cell.replaceFirst("inf$", "Infinity"));
    } catch (NumberFormatException error) {
      throw new IllegalArgumentException("Column '%s' holds '%s', which is not a number".formatted(name, cell));
    }
  }
}
